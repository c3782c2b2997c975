"""Tiny tokenizers with chat templates in the styles of some families of models, and chats."""

import json
import string
from pathlib import Path

import torch

from tests.pretrained.conftest import TINY_DECODER

# An answer lies between ⟦ and ⟧. Those become transformers' own marks, or nothing.
TEMPLATES = {
    "chatml": (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
        "{% if m.role == 'assistant' %}⟦{{ m.content + '<|im_end|>\\n' }}⟧"
        "{% else %}{{ m.content + '<|im_end|>\\n' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
    "llama": (
        "{% for m in messages %}{% if m.role == 'user' %}"
        "{{ bos_token + '[INST] ' + m.content + ' [/INST]' }}"
        "{% else %}⟦{{ ' ' + m.content + eos_token }}⟧{% endif %}{% endfor %}"
    ),
    "gemma": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'system' %}{{ raise_exception('No system role') }}"
        "{% elif m.role == 'user' %}{{ '<turn>user\\n' + m.content | trim + '<end>\\n' }}"
        "{% else %}{{ '<turn>model\\n' }}⟦{{ m.content | trim + '<end>\\n' }}⟧{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<turn>model\\n' }}{% endif %}"
    ),
}
TEMPLATES["phi"] = TEMPLATES["gemma"].replace(
    "model\\n' }}{% endif %}", "model\\n' }}{% else %}{{ eos_token }}{% endif %}"
)
"""This one ends a chat otherwise than a turn."""

CHATS = [
    [
        {"role": role, "content": content}
        for turn in range(1 + number % 3)
        for role, content in (("user", f"say {number}" + "!" * turn), ("assistant", "the cat"))
    ]
    for number in range(10)
]


def make_tokenizer(style=None, marked=False):
    """Return a tokenizer that adds a BOS and a space, as SentencePiece's do."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    merges = [("▁", "c"), ("▁c", "a"), ("▁ca", "t"), ("▁", "a"), ("▁a", "t"), ("a", "t")]
    special = ["<unk>", "</s>", "<s>", "<|im_start|>", "<|im_end|>", "<turn>", "<end>"]
    pieces = [*special, "▁", *string.printable.replace(" ", ""), *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>"))
    backend.add_special_tokens(special)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A", "<s> $A </s> $B", [("<s>", 2), ("</s>", 1)]
    )
    eos = "<|im_end|>" if style == "chatml" else "</s>"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=eos, pad_token="<unk>"
    )
    if style:
        start, end = ("{% generation %}", "{% endgeneration %}") if marked else ("", "")
        tokenizer.chat_template = TEMPLATES[style].replace("⟦", start).replace("⟧", end)
    return tokenizer


def write_model(style=None, folder="model", kind="llama", **settings):
    """Write a tiny language model with that tokenizer."""
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = make_tokenizer(style)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 160}
    config = TINY_DECODER | sizes | {"eos_token_id": tokenizer.eos_token_id} | settings
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def expected_example(style, messages):
    """Return `input_ids` and `labels` as transformers gives them, with the answers marked."""
    encoded = make_tokenizer(style, marked=True).apply_chat_template(
        messages, return_assistant_tokens_mask=True
    )
    pairs = zip(encoded["input_ids"], encoded["assistant_masks"], strict=True)
    labels = [token if is_answer else -100 for token, is_answer in pairs]
    return {"input_ids": encoded["input_ids"], "labels": labels}
