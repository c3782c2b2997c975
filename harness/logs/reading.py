"""Read a log of any format, and refuse whatever is wrong with it by the file's name."""

from __future__ import annotations

import csv
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from harness.errors import InputError
from harness.logs.csv_file import read_csv
from harness.logs.event_files import is_event_file, read_events
from harness.logs.json_file import is_json, read_json
from harness.logs.locate import LogFiles
from harness.logs.table import Log

MAX_BYTES = 256 * 2**20

_SHEET_SUFFIXES = (".csv", ".tsv")


@contextmanager
def refusing(path: Path | str, key: str = "") -> Iterator[None]:
    """Turn a ValueError or an OSError inside the block into a refusal of `path`, under `key`."""
    try:
        yield
    except OSError as error:
        raise InputError(key, f"{path}: {error.strerror}") from error
    except InputError:
        raise
    except RecursionError as error:
        raise InputError(key, f"{path}: nests too deeply") from error
    except (ValueError, csv.Error) as error:
        raise InputError(key, f"{path}: {error}") from error


def read_log(
    log_files: LogFiles, named_columns: Collection[str] = (), guesses_steps: bool = False
) -> Log:
    """Read a log. `named_columns` are those that the user has named, which help to find a header.

    With `guesses_steps` the file is CSV whatever it holds, and `Log.guesses_steps` is set.
    """
    files = log_files.files
    if sum(file.stat().st_size for file in files) > MAX_BYTES:
        raise ValueError(f"is past the limit of {MAX_BYTES // 2**20} MiB")
    first = files[0]
    if not first.is_file():
        raise ValueError("is not an ordinary file")

    if not guesses_steps and first.suffix.lower() not in _SHEET_SUFFIXES:
        if is_event_file(first):
            folder = log_files.path if log_files.path.is_dir() else first.parent
            return read_events(files, folder)
        if is_json(first):
            return read_json(first)
    return replace(read_csv(first, named_columns), guesses_steps=guesses_steps)
