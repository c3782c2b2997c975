"""What a table's cells mean: nothing, a number or a word."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from harness.data.rows.formats import is_blank

_NO_NUMBER = {"na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "."}
"""How programs and people write that a number is missing."""
_PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_FORMATTED_NUMBER = re.compile(
    r"[-+\u2212('$€£¥\s]*\d[\d.,'\u2019\s]*(e[-+]?\d+)?[-%$€£¥)\s]*", re.I
)


def is_missing(cell: Any) -> bool:
    """Return whether a cell is empty. A data frame's empty cells are NaN."""
    return is_blank(cell) or (isinstance(cell, float) and math.isnan(cell))


def to_number(cell: Any) -> float | None:
    """Return a cell's number, or NaN if it says that there is none, or None if it is a word."""
    if is_missing(cell):
        return math.nan
    if isinstance(cell, bool):
        return None
    if isinstance(cell, str):
        if cell.strip().lower() in _NO_NUMBER:
            return math.nan
        if not _PLAIN_NUMBER.fullmatch(cell.strip()):
            return None
    elif not isinstance(cell, int | float | Decimal):
        return None
    return float(cell) if math.isfinite(float(cell)) else None


def to_word(cell: Any) -> str:
    """Return a cell as the name of a class or a category, the same in every format of file."""
    if is_missing(cell):
        return ""
    word = str(cell).strip()
    if word.lower() in ("true", "false"):
        return word.lower()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", word)


def holds_numbers(cells: Sequence[Any]) -> bool:
    """Return whether most of a column's filled cells are numbers, plain or as in `$1,200`."""
    numbers = 0
    words = 0
    for cell in cells:
        number = to_number(cell)
        if number is None and not _FORMATTED_NUMBER.fullmatch(str(cell)):
            words += 1
        elif number is None or not math.isnan(number):
            numbers += 1
    return numbers > words
