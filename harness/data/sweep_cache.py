"""Decode data once for a whole sweep."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

T = TypeVar("T")


def decode_once(decode: Callable[..., T], scratch: Path | None, **arguments: object) -> T:
    """Return `decode(**arguments)`, sharing the result among jobs that have the same `scratch`.

    The first job decodes and stores the result. The others wait for it, and map its arrays into
    memory. Without `scratch`, this is a plain call.
    """
    if scratch is None:
        return decode(**arguments)
    from filelock import FileLock
    from joblib import Memory

    scratch.mkdir(parents=True, exist_ok=True)
    with FileLock(scratch / "decoded.lock"):
        cached_decode = Memory(scratch, mmap_mode="c", verbose=0).cache(decode)
        return cast(T, cached_decode(**arguments))
