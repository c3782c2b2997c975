"""Order and shorten the labels of the report's picture."""

from __future__ import annotations

from collections.abc import Sequence

from harness.report.quantities import parse_numbers, unit_of
from harness.report.rows import Row


def ordered_values(rows: Sequence[Row], key: str) -> list[str]:
    """Return the distinct values of `key`, from the smallest up.

    The lengths of runs go by their updates. Other values of mixed units go unit by unit, and what
    is no number comes last, alphabetically.
    """
    values = sorted({row.settings[key] for row in rows})
    numbers = parse_numbers(values)
    if numbers:
        return sorted(values, key=numbers.__getitem__)
    if key == "trainer.duration":
        updates = {row.settings[key]: row.entries[0].result.total_steps for row in rows}
        return sorted(values, key=updates.__getitem__)
    return sorted(values, key=_place_among_mixed_units)


def _place_among_mixed_units(value: str) -> tuple[bool, str, float]:
    """Return a key to sort by: whether the value is text, its unit, and its number."""
    number = parse_numbers([value])
    if number is None:
        return True, "", 0
    return False, unit_of(value), number[value]


def shorten(text: str, width: int) -> str:
    """Cut `text` to about `width` characters. The middle goes, since labels differ at the ends."""
    if len(text) <= width:
        return text
    head = text[: width // 3]
    tail = text[-2 * width // 3 + 1 :]
    return f"{head}…{tail}"
