"""Load Hugging Face's tokenizers, which both data sources and models need."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

from harness.errors import FullKeyError, describe_error, require_extra

_MAX_CAUSE_LENGTH = 300


def load_tokenizer(name: str, **hub_arguments: Any) -> Any:
    """Load a tokenizer from a folder, or from the local cache of the hub, or else from the hub.

    `hub_arguments`, such as `revision`, go to `from_pretrained`.
    """
    require_extra("data.tokenizer", "transformers", "huggingface")
    from transformers import AutoTokenizer

    folder = Path(name).expanduser()
    source = folder if folder.is_dir() else name
    cause = "it has no vocabulary"
    for local_files_only in (True, False):
        arguments = {"local_files_only": local_files_only, "trust_remote_code": False}
        try:
            tokenizer = AutoTokenizer.from_pretrained(source, **arguments | hub_arguments)
        except Exception as error:
            cause = describe_error(error)[:_MAX_CAUSE_LENGTH]
            continue
        # Given a model's config alone, transformers makes one that turns all text into nothing.
        has_vocabulary = len(tokenizer) > len(tokenizer.all_special_ids) + 1
        if has_vocabulary:
            return tokenizer
    raise FullKeyError("data.tokenizer", f"could not load {name} ({cause})")


def describe_tokenizer(tokenizer: Any) -> str:
    """Return a digest of all that decides which ids a tokenizer gives."""
    backend = getattr(tokenizer, "backend_tokenizer", None)  # only a fast tokenizer has one
    sample_ids = tokenizer("a").input_ids  # shows which special tokens it adds
    rules = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
    special_tokens = sorted(tokenizer.special_tokens_map.items())
    identity = [
        type(tokenizer).__name__,
        rules,
        special_tokens,
        sample_ids,
        tokenizer.chat_template,
    ]
    return hashlib.sha256(ascii(identity).encode()).hexdigest()
