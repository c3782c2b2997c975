"""Read rows of text from a file that has one JSON object on each line."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path

from harness.data.text.tokenizing import TextRow
from harness.errors import InputError

EXPECTED = 'a file with a JSON object on each line, which has "text", or "prompt" and "completion"'


def count_rows(file: Path, key: str) -> int:
    """Return the number of rows in `file`, without parsing them."""
    return sum(1 for _ in _numbered_lines(file, key))


def read_rows(file: Path, key: str) -> Iterator[TextRow]:
    """Yield the rows of `file`. A bad one is refused under `key`, with its line's number."""
    for number, line in _numbered_lines(file, key):
        try:
            row = _parse_row(line)
        except (ValueError, RecursionError) as error:
            raise InputError(key, f"{file}, line {number}: {_explain(error)}") from None
        yield row


def _numbered_lines(file: Path, key: str) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, with its number."""
    try:
        # Bytes that are not UTF-8 get through here, so that their line can be named later.
        with file.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield number, line
    except OSError as error:
        raise InputError(key, f"{file}: {error.strerror}. It should be {EXPECTED}") from error


def _parse_row(line: str) -> TextRow:
    """Return a line's prompt and completion. A `text` is a completion with no prompt."""
    _check_utf8(line)
    record = json.loads(line, strict=False)
    if not isinstance(record, dict):
        raise ValueError(f"is not an object. It should be {EXPECTED}")

    fields = {name.strip().lower(): value for name, value in record.items() if value is not None}
    names = [name for name in ("text", "prompt", "completion") if name in fields]
    if names not in (["text"], ["prompt", "completion"]):
        present = ", ".join(fields) or "nothing"
        raise ValueError(f'needs either "text", or "prompt" and "completion", and has {present}')
    for name in names:
        if not isinstance(fields[name], str):
            raise ValueError(f'its "{name}" must be a string, not {json.dumps(fields[name]):.40}')
        _check_utf8(fields[name])  # a JSON escape can spell half of a surrogate pair

    if names == ["text"]:
        return TextRow(prompt="", completion=fields["text"])
    return TextRow(prompt=fields["prompt"], completion=fields["completion"])


def _check_utf8(text: str) -> None:
    """Raise `UnicodeError` if `text` holds something that UTF-8 can't."""
    text.encode()


def _explain(error: Exception) -> str:
    """Return what is wrong with a line, given the error that parsing it raised."""
    if isinstance(error, UnicodeError):
        return "is not UTF-8 text. Save the file as UTF-8"
    if isinstance(error, json.JSONDecodeError):
        return f"is not a whole JSON object ({error.msg}, at column {error.colno})"
    return str(error)
