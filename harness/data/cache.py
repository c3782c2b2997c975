"""Keep decoded data in a file, so that other ranks, jobs and runs need not decode it again."""

from __future__ import annotations

import logging
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar, cast

from harness.errors import RunError
from harness.system.files import as_write_error, atomic_write

log = logging.getLogger(__name__)

T = TypeVar("T")

_BLOCK_BYTES = 2**22


def cached(file: Path, compute: Callable[[], T]) -> T:
    """Return what `compute` returned when `file` was written, with its arrays mapped into memory.

    If the file is missing or damaged, one process computes and writes it while the others wait. A
    cache that can't be written only costs time, so that gets a warning.
    """
    from filelock import FileLock

    if _is_intact(file):  # this needs no lock, so a read-only cache serves too
        return cast(T, _read(file))

    with ExitStack() as cleanup:
        try:
            with as_write_error(file):
                file.parent.mkdir(parents=True, exist_ok=True)
                cleanup.enter_context(FileLock(file.with_suffix(".lock")))
        except RunError as error:
            log.warning("%s. The data is not cached", error)
            return compute()
        if not _is_intact(file):
            if file.exists():
                log.warning("%s is damaged, and is made anew", file)
            value = compute()
            try:
                _write(file, value)
            except RunError as error:
                log.warning("%s. The data is not cached", error)
                return value
    return cast(T, _read(file))


def decode_once(decode: Callable[..., T], scratch: Path | None, **arguments: object) -> T:
    """Return `decode(**arguments)`, sharing the result among a sweep's jobs through `scratch`.

    Without `scratch`, this is a plain call.
    """
    if scratch is None:
        return decode(**arguments)
    import joblib

    digest = joblib.hash([decode.__qualname__, arguments])
    return cached(scratch / f"decoded-{digest}.joblib", lambda: decode(**arguments))


def _read(file: Path) -> Any:
    import joblib

    return joblib.load(file, mmap_mode="c")


def _write(file: Path, value: object) -> None:
    import joblib

    with atomic_write(file, "wb") as stream:
        joblib.dump(value, stream)
    with atomic_write(_checksum_file(file), "wb") as stream:
        stream.write(_checksum(file))


def _is_intact(file: Path) -> bool:
    try:
        return _checksum_file(file).read_bytes() == _checksum(file)
    except OSError:
        return False


def _checksum_file(file: Path) -> Path:
    return file.with_suffix(".crc")


def _checksum(file: Path) -> bytes:
    crc = 0
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK_BYTES):
            crc = zlib.crc32(block, crc)
    return b"%08x" % crc
