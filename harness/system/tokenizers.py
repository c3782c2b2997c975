"""Hugging Face's tokenizers, which both data and models need."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from harness.errors import FullKeyError, describe_error, require_extra


def load_tokenizer(name: str) -> Any:
    """From a folder, or from this machine's copy of the hub's, or else from the hub."""
    require_extra("data.tokenizer", "transformers", "huggingface")
    from transformers import AutoTokenizer

    folder, cause = Path(name).expanduser(), "it has no vocabulary"
    for offline in (True, False):
        try:
            found = AutoTokenizer.from_pretrained(
                folder if folder.is_dir() else name, local_files_only=offline
            )
        except Exception as error:
            cause = describe_error(error)[:300]
            continue
        # Given a model's config alone, transformers makes one that turns all text into nothing.
        if len(found) > len(found.all_special_ids) + 1:
            return found
    raise FullKeyError("data.tokenizer", f"could not load {name} ({cause})")
