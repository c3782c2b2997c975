"""Durations, and the one clock they resolve to: completed optimizer updates."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction

from harness.errors import InputError

Duration = int | float | str
"""`500` or `1e4` updates, `2ep` epochs, `5%` of the run, `1e5samples` or `1e6tokens`."""

MAX_UPDATES = 10**11

_DURATION = re.compile(
    r"((?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:e[+-]?\d{1,2})?)\s*(ep|%|samples|tokens|)"
)


class NeedsData(InputError):
    """A length that can't be resolved without knowing the data's size."""


def nearest_step(position: Fraction | int) -> int:
    """Round a boundary, halves up. Rounding boundaries, not lengths, makes phases add up."""
    return math.floor(position + Fraction(1, 2))


def parse(key: str, duration: Duration) -> tuple[Fraction, str]:
    """The exact amount, and the unit (empty for updates)."""
    text = str(duration).strip().lower()
    match = _DURATION.fullmatch(text)
    if not match:
        cause = "can't be negative" if text.startswith("-") else "is not a duration"
        raise InputError(
            key, f"{duration!r} {cause}. Write 500 (updates), 2ep, 5%, 1e5samples or 1e6tokens"
        )
    amount, unit = Fraction(match[1]), match[2]
    if not unit and amount.denominator != 1:
        hint = f"{float(amount * 100):g}% for a share of the run" if amount < 1 else f"{text}ep"
        raise InputError(key, f"{text} is not a whole number of updates. Did you mean {hint}?")
    return amount, unit


@dataclass(frozen=True)
class Clock:
    """A run's length in updates, with what is known about converting other units."""

    total: int = 0
    steps_per_epoch: int | None = None
    batch_size: int | None = None
    examples: int | None = None
    tokens_per_example: int | None = None
    counts_epochs: bool = False

    def lasting(self, key: str, duration: Duration) -> Clock:
        """This clock, for a run of the given length."""
        if parse(key, duration)[1] == "%":
            raise InputError(key, "a run's length can't be a share of itself: use updates or ep")
        return replace(self, total=self.steps(key, duration, at_least=1))

    def steps(self, key: str, duration: Duration, at_least: int = 0) -> int:
        steps = nearest_step(self.exact(key, duration))
        if steps < at_least:
            unit = "epoch" if self.counts_epochs else "update"
            raise InputError(key, f"must be at least {at_least} {unit}, and {duration} is {steps}")
        return steps

    def period(self, key: str, duration: Duration) -> int:
        """The length of something that repeats: a share too small for one update is one."""
        exact = self.exact(key, duration)
        if not exact:
            raise InputError(key, "must be above 0")
        return max(1, nearest_step(exact))

    def exact(self, key: str, duration: Duration) -> Fraction:
        """A duration in updates, before rounding."""
        amount, unit = parse(key, duration)
        if self.counts_epochs and unit != "%" and (unit not in ("", "ep") or amount % 1):
            raise InputError(key, f"with interval=epoch lengths are whole epochs, not {duration}")
        if unit == "%":
            amount *= Fraction(self.total, 100)
        elif unit == "ep":
            amount *= self.epoch_length(key)
        elif unit:
            amount = self._from_samples(key, amount, unit)
        if amount > MAX_UPDATES:
            raise InputError(key, f"{duration} is past the limit of {MAX_UPDATES:,} updates")
        return amount

    def epoch_length(self, key: str) -> int:
        if self.steps_per_epoch is None:
            raise NeedsData(key, "needs epochs, and the data has no known length. Count in updates")
        return self.steps_per_epoch

    def epoch(self, step: int) -> int:
        """Whole epochs completed after `step` updates; 0 throughout a stream."""
        return step // self.steps_per_epoch if self.steps_per_epoch else 0

    def in_epochs(self, key: str) -> Clock:
        """The same run on a clock that ticks once an epoch."""
        epochs = math.ceil(Fraction(self.total, self.epoch_length(key)))
        return Clock(epochs, steps_per_epoch=1, counts_epochs=True)

    def _from_samples(self, key: str, amount: Fraction, unit: str) -> Fraction:
        if self.batch_size is None:
            raise NeedsData(key, f"{unit} need a known batch size. Count in updates")
        if unit == "tokens":
            if self.tokens_per_example is None:
                raise NeedsData(key, "this data has no tokens: see data.tokens_per_example")
            amount /= self.tokens_per_example
        if self.examples is None:
            return amount / self.batch_size
        # Each epoch ends on a short batch, so whole epochs are counted first.
        epochs, rest = divmod(amount, self.examples)
        return epochs * self.epoch_length(key) + rest / self.batch_size


@contextmanager
def epochs_from_argument(steps_per_epoch: int | None) -> Iterator[Clock]:
    """A clock for Python callers, who have no data to measure and give an epoch's length."""
    try:
        yield Clock(steps_per_epoch=steps_per_epoch)
    except NeedsData as error:
        raise InputError(error.key, "count in updates, or pass steps_per_epoch for ep") from error
