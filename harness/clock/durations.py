"""Durations as users write them, such as `500`, `2ep` or `5%`, and how they are rounded."""

from __future__ import annotations

import math
import re
from fractions import Fraction

from harness.errors import InputError

Duration = int | float | str
"""`500` or `1e4` updates, `2ep` epochs, `5%` of the run, `1e5samples` or `1e6tokens`."""

UPDATES = ""
"""The unit of a bare number. The other units are `ep`, `%`, `samples` and `tokens`."""

HALF = Fraction(1, 2)

# The digits are limited because the number is read exactly: 1e999999999 would fill the memory.
_NUMBER = r"(?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:e[+-]?\d{1,2})?"
_DURATION = re.compile(rf"({_NUMBER})\s*(ep|%|samples|tokens|)")
_TIME = re.compile(rf"({_NUMBER})\s*(s|min|h)")
_SECONDS_PER_UNIT = {"s": 1, "min": 60, "h": 3600}


class NeedsData(InputError):
    """A duration can't be converted to updates without knowing the size of the data."""


def parse(key: str, duration: Duration) -> tuple[Fraction, str]:
    """Split a duration into its exact amount and its unit, or refuse it under the setting `key`.

    `"0.5ep"` gives `(Fraction(1, 2), "ep")`, and `500` gives `(Fraction(500), UPDATES)`.
    """
    text = str(duration).strip().lower()
    match = _DURATION.fullmatch(text)
    if seconds_in(duration) is not None:
        cause = f"{text} is a time, which only a trainer's duration may be. Write 500, 2ep or 5%"
        raise InputError(key, cause)
    if not match:
        cause = "can't be negative" if text.startswith("-") else "is not a duration"
        raise InputError(
            key, f"{duration!r} {cause}. Write 500 (updates), 2ep, 5%, 1e5samples or 1e6tokens"
        )
    amount = Fraction(match[1])
    unit = match[2]
    if unit == UPDATES and amount.denominator != 1:
        hint = f"{float(amount * 100):g}% for a share of the run" if amount < 1 else f"{text}ep"
        raise InputError(key, f"{text} is not a whole number of updates. Did you mean {hint}?")
    return amount, unit


def seconds_in(duration: Duration) -> float | None:
    """Return the seconds in a time such as `2h`, `90min` or `45s`. Other durations give None."""
    match = _TIME.fullmatch(str(duration).strip().lower())
    if not match:
        return None
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


def nearest_step(position: Fraction | int) -> int:
    """Round a position in the run to a whole number of updates, with halves going up.

    Round where phases end, never how long they are, so that they add up. Phases of 25% and 75% of
    10 updates end at 3 and 10, where lengths rounded to 3 and 8 would overrun.
    """
    return math.floor(position + HALF)
