"""Decode data once for a whole sweep."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

T = TypeVar("T")


def once(decode: Callable[..., T], scratch: Path | None, *arguments: object) -> T:
    """`decode(*arguments)`. With `scratch`, the first job decodes and the rest map its arrays."""
    if scratch is None:
        return decode(*arguments)
    from filelock import FileLock
    from joblib import Memory

    scratch.mkdir(parents=True, exist_ok=True)
    with FileLock(scratch / "decoded.lock"):
        return cast(T, Memory(scratch, mmap_mode="c", verbose=0).cache(decode)(*arguments))
