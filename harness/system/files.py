"""Writes that a kill or a power cut can't leave half done."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import IO, Any

from harness.errors import RunError


@contextmanager
def as_write_error(path: Path) -> Iterator[None]:
    """The system's error for a failed write does not say which file it was."""
    try:
        yield
    except OSError as error:
        raise RunError(f"could not write {path}: {error.strerror or error}") from error


def set_aside(path: Path, copy: bool = False) -> Path:
    """Keep a file that is about to be replaced, under a name that is free."""
    names = (path.with_name(f"{path.name}.damaged{number or ''}") for number in count())
    kept = next(name for name in names if not name.exists())
    with as_write_error(kept):
        (shutil.copyfile if copy else os.rename)(path, kept)
    return kept


@contextmanager
def atomic_write(path: Path, mode: str = "w") -> Iterator[IO[Any]]:
    """Write `path` whole and synced, or leave what was there."""
    partial = path.with_name(f".{path.name}.partial")
    text: dict[str, Any] = {} if "b" in mode else {"encoding": "utf-8", "newline": ""}
    try:
        with as_write_error(path):
            with partial.open(mode, **text) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _sync(path.parent)  # the rename is durable once its folder is synced


@contextmanager
def atomic_dir(folder: Path) -> Iterator[Path]:
    """Fill the folder that this yields. It appears as `folder` whole and synced, or not at all."""
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        with as_write_error(folder):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            yield partial
            for path in [*partial.rglob("*"), partial]:
                if path.is_file():  # safetensors makes files that only their owner can read
                    path.chmod(partial.stat().st_mode & 0o666)
                _sync(path)
            partial.replace(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    _sync(folder.parent)


def _sync(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
