"""Turn the names of metrics and settings into keys that MLflow accepts.

MLflow refuses a whole batch for one bad key, and takes a key for a relative path.
"""

from __future__ import annotations

import re
from collections.abc import Collection

_MAX_KEY_BYTES = 240  # MLflow allows 250 characters, which leaves room for a number


def assign_key(name: str, keys: dict[str, str], keys_are_files: bool) -> str:
    """Return the key of `name`. If `keys` has none for it yet, add one that no other name has.

    In a store whose keys are files, `acc` and `acc/top5` can't both be keys.
    """
    if name in keys:
        return keys[name]
    key = _valid_key(name)
    if keys_are_files and _clashes_as_a_path(key, keys.values()):
        key = key.replace("/", "_")

    stem = key
    number = 1
    while key in keys.values() or (keys_are_files and _clashes_as_a_path(key, keys.values())):
        number += 1
        key = f"{stem}_{number}"
    keys[name] = key
    return key


def _valid_key(name: str) -> str:
    key = re.sub(r"[^\w./ -]", "_", name)
    key = key.encode()[:_MAX_KEY_BYTES].decode(errors="ignore")
    has_odd_part = any(part in ("", ".", "..") for part in key.split("/"))
    if has_odd_part:
        key = key.replace("/", "_")
    if key in ("", ".") or key.startswith(".."):
        key = f"_{key}"
    return key


def _clashes_as_a_path(key: str, others: Collection[str]) -> bool:
    return any(key.startswith(f"{other}/") or other.startswith(f"{key}/") for other in others)
