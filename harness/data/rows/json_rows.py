"""Read the rows of JSON Lines, or of one JSON array.

Python's own parser does it. That of `datasets` refuses a file for a NaN or a long integer in any
column, takes texts for dates, and rounds floats if a column has values of several types.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.errors import InputError

_SURROGATE_ESCAPE = re.compile(r"\\ud[89a-f]", re.IGNORECASE)


def read_json_rows(file: Path) -> Iterator[dict[str, Any]]:
    """Yield each row with all of the file's columns. Those that it lacks are None."""
    columns: dict[str, None] = {}
    for row in _objects(file):
        columns.update(dict.fromkeys(row))
    if not columns:
        raise InputError("", f"{file}: is empty")
    for row in _objects(file):
        yield columns | row


def _objects(file: Path) -> Iterator[dict[str, Any]]:
    for place, value in _values(file):
        if not isinstance(value, dict):
            raise InputError("", f"{file}, {place}: is not an object, as a row must be")
        yield {name.strip(): cell for name, cell in value.items()}


def _values(file: Path) -> Iterator[tuple[str, Any]]:
    """Yield each line's value, or each of the array's, with its place for a message."""
    import fsspec

    with fsspec.open(str(file), "rt", encoding="utf-8", compression="infer") as lines:
        is_first = True
        for number, raw_line in enumerate(lines, 1):
            line = raw_line.removeprefix("\ufeff")  # files that were joined may each have one
            if not line.strip():
                continue
            if is_first and line.lstrip().startswith("["):
                for index, value in enumerate(_parse(line + lines.read(), file, number), 1):
                    yield f"row {index}", value
            else:
                yield f"line {number}", _parse(line.rstrip(), file, number)
            is_first = False


def _parse(text: str, file: Path, first_line: int) -> Any:
    """Return the value of a text. NaN and the infinities, which Python writes, become None."""
    try:
        value = json.loads(text, strict=False, parse_constant=lambda name: None)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        fault = f"{error.msg}, at column {error.colno}"
        cause = f"{file}, line {line}: is not a whole JSON object ({fault})"
        raise InputError("", cause) from error
    if _SURROGATE_ESCAPE.search(text):
        return _without_half_characters(value)
    return value


def _without_half_characters(value: Any) -> Any:
    """Put U+FFFD for each lone surrogate, such as is left of an emoji where a text was cut."""
    text = json.dumps(value, ensure_ascii=False)
    return json.loads(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))
