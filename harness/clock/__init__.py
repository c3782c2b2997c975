"""Durations, and the one clock they resolve to: completed optimizer updates."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate

from harness.clock.batches import Amount, BatchSchedule, Segment
from harness.errors import FullKeyError, InputError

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
    ramp: tuple[tuple[int, Duration], ...] = ()
    """Phases of (batch size, duration). `batch_size` and `steps_per_epoch` hold after them."""
    since: int = 0
    """The update at which this run was branched from another."""
    past: BatchSchedule | None = None
    """The pace up to `since`, and the data position there, unless it follows from the rest."""
    batch_schedule: BatchSchedule | None = None
    """Set by `with_duration`, unless the batch size and the data are the same throughout."""
    unit: str = ""
    """That of the run's length. When the pace changes, a percentage is a share in this unit."""
    origin: int = 0
    """Where in the run this clock's update 0 lies: a phase has a clock of its own."""

    def with_duration(self, key: str, duration: Duration) -> Clock:
        """This clock, for a run of the given length."""
        if parse(key, duration)[1] == "%":
            raise InputError(key, "a run's length can't be a share of itself: use updates or ep")
        clock = self
        if self.ramp or self.past:
            pace, unit = self._ramped(key, duration)[0], parse(key, duration)[1]
            clock = replace(self, batch_schedule=pace, unit=unit)
            if len(pace.segments) == 1:
                clock = replace(clock, batch_schedule=None)
        return replace(clock, total=clock.steps(key, duration, at_least=1))

    def ramp_ends(self, duration: Duration) -> list[int]:
        """The update at which each phase of the ramp ends, in a run of that length."""
        return self._ramped("duration", duration)[1] if self.ramp else []

    def phase(self, start: int, length: int) -> Clock:
        return replace(self, total=length, origin=self.origin + start)

    @property
    def segments(self) -> tuple[Segment, ...]:
        if self.batch_schedule:
            return self.batch_schedule.segments
        return (Segment(0, self.batch_size or 1, self.examples, self.tokens_per_example),)

    def steps(self, key: str, duration: Duration, at_least: int = 0) -> int:
        steps = nearest_step(self.exact(key, duration))
        if steps < at_least:
            unit = "epoch" if self.counts_epochs else "update"
            raise InputError(key, f"must be at least {at_least} {unit}, and {duration} is {steps}")
        return steps

    def period(self, key: str, duration: Duration) -> int:
        """The length of something that repeats: a share too small for one update is one."""
        if self.is_uneven(duration):
            raise InputError(
                key,
                f"{duration} is no fixed number of updates, since the batch size or the data "
                "changes during this run. Count in updates, or use interval=epoch",
            )
        return self.first_period(key, duration)

    def first_period(self, key: str, duration: Duration) -> int:
        exact = self.exact(key, duration)
        if not exact:
            raise InputError(key, "must be above 0")
        return max(1, nearest_step(exact))

    def is_uneven(self, duration: Duration) -> bool:
        """Whether its length in updates depends on where in the run it lies."""
        unit = parse("", duration)[1]
        return bool(self.batch_schedule and (self.unit if unit == "%" else unit))

    def every(self, key: str, duration: Duration | None) -> Callable[[int], bool]:
        """Whether a count of updates is the nearest one to some multiple of `duration`."""
        if duration is None:
            return lambda step: False
        period = self.first_period(key, duration)
        if not (self.batch_schedule and self.is_uneven(duration)):
            return lambda step: step % period == 0
        (amount, unit), pace, half = (
            self._in_units(*parse(key, duration)),
            self.batch_schedule,
            Fraction(1, 2),
        )

        def multiples(step: Amount) -> int:
            return -(-pace.measure(unit, step) // amount)

        return lambda step: multiples(step + half) > multiples(step - half)

    def exact(self, key: str, duration: Duration, after: Amount = 0) -> Fraction:
        """A duration in updates, before rounding, if it begins `after` that many."""
        amount, unit = parse(key, duration)
        if self.counts_epochs and unit != "%" and (unit not in ("", "ep") or amount % 1):
            raise InputError(key, f"with interval=epoch lengths are whole epochs, not {duration}")
        if self.is_uneven(duration):
            amount = self.along(key, amount, unit, after)
        elif unit == "%":
            amount *= Fraction(self.total, 100)
        elif unit == "ep":
            amount *= self.epoch_length(key)
        elif unit:
            amount = self._from_samples(key, amount, unit)
        if amount > MAX_UPDATES:
            raise InputError(key, f"{duration} is past the limit of {MAX_UPDATES:,} updates")
        return amount

    def exact_at_end(self, key: str, duration: Duration) -> Fraction:
        """Likewise, if it ends where the run does."""
        if not self.is_uneven(duration):
            return self.exact(key, duration)
        amount, unit = parse(key, duration)
        return -self.along(key, -amount, unit, self.total)

    def edges(
        self, key: str, durations: Sequence[Duration], stretch: bool = False
    ) -> list[Fraction]:
        """Where each of some phases ends. With `stretch` the last one ends with the run."""
        edges = [Fraction(0)]
        for i, duration in enumerate(durations):
            edges.append(edges[-1] + self.exact(f"{key}[{i}]", duration, edges[-1]))
        amounts, units = zip(*(parse(key, duration) for duration in durations), strict=True)
        if stretch and len(set(units)) == 1 and self.is_uneven(durations[0]):
            scale = self.extent(units[0]) / sum(amounts)
            return [self.along(key, end * scale, units[0]) for end in accumulate(amounts)]
        return [edge * (self.total / edges[-1] if stretch else 1) for edge in edges[1:]]

    def along(self, key: str, amount: Fraction, unit: str, after: Amount = 0) -> Fraction:
        """The updates that take in that much, where the pace changes."""
        (amount, unit), start = self._in_units(amount, unit), self.origin + after
        pace = _knowing(BatchSchedule(self.segments), key, unit)
        return amount and pace.step_at(unit, pace.measure(unit, start) + amount) - start

    def extent(self, unit: str) -> Fraction:
        """The run's length in that unit."""
        ends = (self.origin, self.origin + self.total)
        start, end = (
            (0, 100)
            if unit == "%"
            else (BatchSchedule(self.segments).measure(unit, k) for k in ends)
        )
        return Fraction(end - start)

    def epoch_length(self, key: str) -> int:
        if self.steps_per_epoch is None:
            raise NeedsData(key, "needs epochs, and the data has no known length. Count in updates")
        return self.steps_per_epoch

    def epoch(self, step: int) -> int:
        """Whole epochs completed after `step` updates; 0 throughout a stream."""
        if self.batch_schedule:
            return self.batch_schedule.epoch(self.origin + step) - self.batch_schedule.epoch(
                self.origin
            )
        return step // self.steps_per_epoch if self.steps_per_epoch else 0

    def starts_epoch(self, step: int) -> bool:
        if self.batch_schedule:
            return self.batch_schedule.starts_epoch(self.origin + step)
        return self.steps_per_epoch is not None and step % self.steps_per_epoch == 0

    def epoch_start(self, key: str, epoch: int) -> int:
        if not (self.batch_schedule and epoch > 0):
            return epoch * self.epoch_length(key)
        whole = self.batch_schedule.epoch(self.origin) + epoch
        return int(_knowing(self.batch_schedule, key, "ep").step_at("ep", whole)) - self.origin

    def epochs_begun(self, key: str, updates: int) -> int:
        self.epoch_start(key, 1)
        return self.epoch(updates - 1) + 1 if updates else 0

    def in_epochs(self, key: str) -> Clock:
        """The same run on a clock that ticks once an epoch."""
        return Clock(self.epochs_begun(key, self.total), steps_per_epoch=1, counts_epochs=True)

    def _in_units(self, amount: Fraction, unit: str) -> tuple[Fraction, str]:
        return (amount * self.extent(self.unit) / 100, self.unit) if unit == "%" else (amount, unit)

    def _ramped(self, key: str, duration: Duration) -> tuple[BatchSchedule, list[int]]:
        """The pace, and where each phase ends. One that ended before `since` plays no part."""
        if self.batch_size is None:
            raise NeedsData("data.batch_ramp", "needs the data's size")
        pace = self.past or BatchSchedule(replace(self, batch_schedule=None).segments)
        (whole, of), edge, ends = parse(key, duration), Fraction(0), [0]
        for i, (size, length) in enumerate(self.ramp):
            amount, unit = parse(own := f"data.batch_ramp[{i}]", length)
            amount, unit = (amount * whole / 100, of) if unit == "%" else (amount, unit)
            # Measured at the pace of the phase before, so that the phases add up.
            reached = _knowing(pace, own, unit).measure(unit, edge) if unit else edge
            pace = pace.with_batch(max(ends[-1], self.since), size)
            edge = max(edge, pace.step_at(unit, reached + amount) if unit else reached + amount)
            ends.append(nearest_step(edge))
        return pace.with_batch(max(ends[-1], self.since), self.batch_size), ends[1:]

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


def _knowing(pace: BatchSchedule, key: str, unit: str) -> BatchSchedule:
    if not pace.knows(unit):
        lacking = "a known length" if unit == "ep" else "tokens: see data.tokens_per_example"
        error = FullKeyError if key.startswith("data.") else NeedsData
        raise error(key, f"counts {unit}, and not all of the run's data has {lacking}")
    return pace


@contextmanager
def epochs_from_argument(steps_per_epoch: int | None) -> Iterator[Clock]:
    """A clock for Python callers, who have no data to measure and give an epoch's length."""
    try:
        yield Clock(steps_per_epoch=steps_per_epoch)
    except NeedsData as error:
        raise InputError(error.key, "count in updates, or pass steps_per_epoch for ep") from error
