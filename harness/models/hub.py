"""Reach a model's files, on the Hugging Face hub or in a folder."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from harness.errors import InputError, describe_error

ACCESS_ARGUMENTS = (
    "token",
    "cache_dir",
    "local_files_only",
    "force_download",
    "proxies",
    "trust_remote_code",
)
"""The arguments of `from_pretrained` that say how to get at a repository's files."""

VERSION_ARGUMENTS = ("revision", "code_revision", "subfolder", "gguf_file")
"""Those that say which of its files are meant."""

WEIGHTS_ARGUMENTS = ("variant", "use_safetensors")
"""Those that only the loader of the weights takes."""

_MAX_CAUSE_LENGTH = 400


def select_arguments(options: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Return those `options` that have one of these names, and are not null."""
    return {name: options[name] for name in names if options.get(name) is not None}


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence transformers. A download still shows its progress bar in a terminal."""
    from huggingface_hub.utils import enable_progress_bars as enable_download_bars
    from transformers.utils import logging as transformers_logging

    verbosity = transformers_logging.get_verbosity()
    had_bars = transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    if had_bars and sys.stderr.isatty():
        enable_download_bars()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if had_bars:
            transformers_logging.enable_progress_bar()


@contextmanager
def quiet_hub_access(name: str) -> Iterator[None]:
    """Silence transformers, and refuse the model `name` if that fails to load it."""
    try:
        with quiet_transformers():
            yield
    except InputError:
        raise
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno:  # a disk's error, not the hub's
            raise
        if "trust_remote_code=True" in str(error):
            cause = f"{name} brings code of its own. To run that: +model.trust_remote_code=true"
            raise InputError("name", cause) from error
        cause = describe_error(error)[:_MAX_CAUSE_LENGTH]
        raise InputError("name", f"could not load {name} ({cause})") from error
