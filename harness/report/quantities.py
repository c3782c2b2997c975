"""Read settings, which a report holds as text, as numbers that can be ordered and plotted."""

from __future__ import annotations

import math
from collections.abc import Iterable

from harness.clock import parse
from harness.errors import InputError


def parse_numbers(texts: Iterable[str]) -> dict[str, float] | None:
    """Map each text to its number, or return None unless all are finite and have the same unit.

    A duration such as `2ep` or `5%` counts as its number. A zero goes with any unit.
    """
    numbers = {}
    units = set()
    for text in dict.fromkeys(texts):
        try:
            number, unit = _parse_quantity(text)
        except InputError:
            return None
        numbers[text] = number
        if number != 0:
            units.add(unit)
    if len(units) > 1 or not all(map(math.isfinite, numbers.values())):
        return None
    return numbers


def unit_of(text: str) -> str:
    """Return a duration's unit, such as `ep` for `2ep`. Any other text has the empty unit."""
    try:
        _, unit = parse("", text)
    except InputError:
        return ""
    return unit


def _parse_quantity(text: str) -> tuple[float, str]:
    """Return the number and its unit. Raises InputError if `text` is no number or duration."""
    try:
        return float(text), ""
    except ValueError:
        amount, unit = parse("", text)
        return float(amount), unit
