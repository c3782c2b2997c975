"""Order and shorten the labels of the report's picture."""

from __future__ import annotations

from collections.abc import Sequence

from harness.report.quantities import parse_numbers
from harness.report.rows import Row


def ordered_values(rows: Sequence[Row], key: str) -> list[str]:
    """Return the distinct values of `key`, by size if all are numbers and else alphabetically."""
    values = {row.settings[key] for row in rows}
    numbers = parse_numbers(values)
    if numbers:
        return sorted(values, key=numbers.__getitem__)
    return sorted(values)


def shorten(text: str, width: int) -> str:
    """Cut `text` to about `width` characters. The middle goes, since labels differ at the ends."""
    if len(text) <= width:
        return text
    head = text[: width // 3]
    tail = text[-2 * width // 3 + 1 :]
    return f"{head}…{tail}"
