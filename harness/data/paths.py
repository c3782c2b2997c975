"""Check the paths in a source's settings, and name the config key that each came from."""

from __future__ import annotations

from pathlib import Path

from harness.errors import InputError


def check_path(key: str, path: str | Path | None, expected: str) -> Path:
    """Return `path` with `~` expanded, or refuse it under `key` if it is no file or folder.

    `expected` says what should be there, as in "a text file".
    """
    if path is None:
        raise InputError(key, f"is required: {expected}")
    path = Path(str(path)).expanduser()
    if not path.exists():
        raise InputError(key, f"{path} does not exist. It should be {expected}")
    if not (path.is_file() or path.is_dir()):  # a pipe or a device may never end
        raise InputError(key, f"{path} is not an ordinary file. It should be {expected}")
    return path


def config_key(part: str) -> str:
    """Return the key, within `data`, that says where a stored part is."""
    if part == "train":
        return "path"
    if part == "val":
        return "val_path"
    return part.replace("val_", "extra_val.", 1)
