"""Write files and folders so that a kill or a power cut can't leave them half done."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from harness.errors import RunError

_READ_WRITE_BITS = 0o666


@contextmanager
def as_write_error(path: Path) -> Iterator[None]:
    """Turn an OSError into a RunError that names `path`, which the system's own error does not."""
    try:
        yield
    except OSError as error:
        raise RunError(f"could not write {path}: {error.strerror or error}") from error


def set_aside(path: Path, copy: bool = False) -> Path:
    """Move a file that is about to be replaced to `NAME.damaged`, and return the new path.

    A number is added if that name is taken. With `copy`, the file also stays where it is.
    """
    backup = path.with_name(f"{path.name}.damaged")
    number = 0
    while backup.exists():
        number += 1
        backup = path.with_name(f"{path.name}.damaged{number}")
    with as_write_error(backup):
        if copy:
            shutil.copyfile(path, backup)
        else:
            path.rename(backup)
    return backup


@contextmanager
def atomic_write(path: Path, mode: str = "w") -> Iterator[IO[Any]]:
    """Yield an open file that replaces `path`, synced to the disk, once the block has ended.

    If the block raises or the process dies, `path` stays as it was. Text is written as UTF-8.
    """
    partial = path.with_name(f".{path.name}.partial")
    text_options: dict[str, Any] = {}
    if "b" not in mode:
        text_options = {"encoding": "utf-8", "newline": ""}
    try:
        with as_write_error(path):
            with partial.open(mode, **text_options) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _sync_to_disk(path.parent)  # the rename is durable once its folder is synced


@contextmanager
def atomic_dir(folder: Path) -> Iterator[Path]:
    """Yield an empty folder to fill. It appears as `folder` complete and synced, or not at all."""
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        with as_write_error(folder):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            yield partial
            # safetensors makes files that only their owner can read. The new folder's own
            # permissions show what the user's umask allows.
            file_permissions = partial.stat().st_mode & _READ_WRITE_BITS
            for path in partial.rglob("*"):
                if path.is_file():
                    path.chmod(file_permissions)
                _sync_to_disk(path)
            _sync_to_disk(partial)
            partial.replace(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    _sync_to_disk(folder.parent)


def _sync_to_disk(path: Path) -> None:
    """Wait until a file or a folder is on the disk. Only POSIX systems can open a folder."""
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
