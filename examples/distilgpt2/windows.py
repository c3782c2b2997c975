"""A text file as windows of a Hugging Face tokenizer's tokens."""

from pathlib import Path

import torch
from transformers import AutoTokenizer


def windows(path: str, tokenizer: str, length: int) -> list[dict[str, torch.Tensor]]:
    """Cut the file into examples of `length` tokens. The model shifts the labels itself."""
    text = Path(path).read_text(encoding="utf-8")
    encode = AutoTokenizer.from_pretrained(tokenizer)
    tokens = torch.tensor(encode(text, verbose=False).input_ids)
    return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, length, length)]
