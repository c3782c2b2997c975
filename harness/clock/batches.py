"""How far into its data a run is after any update, when its batch size or its data changes."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import count, pairwise
from typing import NamedTuple

Amount = Fraction | int


class Segment(NamedTuple):
    """A stretch of a run, from update `step` on, with one batch size and one training set."""

    step: int
    batch_size: int
    examples: int | None = None
    """In an epoch. None for a stream."""
    tokens_per_example: int | None = None
    position: int = 0
    """Where it begins: whole epochs times `examples`, plus what is read of the current one."""

    def position_at(self, step: Amount) -> Amount:
        """No batch spans two epochs, so each epoch may end on a short one."""
        updates, size = step - self.step, self.batch_size
        if not self.examples:
            return self.position + updates * size
        end, first, later = self._epochs(self.examples)
        if updates < first:
            return min(self.position + updates * size, end)
        epochs, rest = divmod(updates - first, later)
        return end + epochs * self.examples + min(rest * size, self.examples)

    def step_at(self, position: Amount) -> Fraction:
        if self.examples:
            end, first, later = self._epochs(self.examples)
            if position >= end:
                epochs, rest = divmod(position - end, self.examples)
                return self.step + first + epochs * later + Fraction(rest, self.batch_size)
        return self.step + Fraction(position - self.position, self.batch_size)

    def worth(self, unit: str) -> Amount:
        """What one example adds to a count of `samples`, `tokens` or `ep`."""
        if unit == "ep":
            return Fraction(1, self.examples) if self.examples else 0
        return 1 if unit == "samples" else self.tokens_per_example or 0

    def _epochs(self, examples: int) -> tuple[int, int, int]:
        """Where its first epoch ends, the updates up to there, and those of a whole epoch."""
        left = examples - self.position % examples
        return self.position + left, -(-left // self.batch_size), -(-examples // self.batch_size)


class Batch(NamedTuple):
    """Which places of an epoch's order an update takes."""

    epoch: int
    places: slice
    number: int
    """Counted from the start of the epoch or of the leg, whichever is later."""


@dataclass(frozen=True)
class BatchSchedule:
    """A run's legs, in order. The first begins at update 0, and the last goes on for ever."""

    segments: tuple[Segment, ...] = ()

    @cached_property
    def varies(self) -> bool:
        return len({leg.batch_size for leg in self.segments}) > 1

    def segment(self, step: Amount) -> Segment:
        return self.segments[self._index(step)]

    def before(self, step: int) -> BatchSchedule:
        return BatchSchedule(tuple(leg for leg in self.segments if leg.step < step))

    def with_batch(self, step: int, size: int) -> BatchSchedule:
        """From `step` on, in the same data."""
        leg, kept = self.segment(step), self.before(step).segments
        own = leg._replace(step=step, batch_size=size, position=int(leg.position_at(step)))
        if kept and own == kept[-1]._replace(step=step, position=kept[-1].position_at(step)):  # type: ignore[arg-type]
            return BatchSchedule(kept)
        return BatchSchedule((*kept, own))

    def with_data(self, step: int, examples: int | None, tokens: int | None) -> BatchSchedule:
        """From `step` on, starting at the top of a new epoch."""
        leg = self.segment(step)
        epoch = -(-int(leg.position_at(step)) // leg.examples) if leg.examples else 0
        own = Segment(step, leg.batch_size, examples, tokens, epoch * (examples or 0))
        return BatchSchedule((*self.before(step).segments, own))

    def knows(self, unit: str) -> bool:
        return all(leg.worth(unit) for leg in self.segments)

    def epoch(self, step: int) -> int:
        leg = self.segment(step)
        return int(leg.position_at(step)) // leg.examples if leg.examples else 0

    def starts_epoch(self, step: int) -> bool:
        leg = self.segment(step)
        return bool(leg.examples and not leg.position_at(step) % leg.examples)

    def measure(self, unit: str, step: Amount) -> Amount:
        """The `samples`, `tokens` or `ep` that that many updates have taken in."""
        leg = self.segments[i := self._index(step)]
        return self._starts[unit][i] + (leg.position_at(step) - leg.position) * leg.worth(unit)

    def step_at(self, unit: str, amount: Amount) -> Fraction:
        """The inverse of `measure`, before rounding."""
        starts = self._starts[unit]
        leg = self.segments[i := max(0, bisect_right(starts, amount) - 1)]
        step = leg.step_at(leg.position + Fraction(amount - starts[i]) / leg.worth(unit))
        return min([step, *(Fraction(later.step) for later in self.segments[i + 1 :])])

    def batch(self, step: int) -> Batch:
        leg = self.segment(step)
        examples = leg.examples or 1
        epoch, start = divmod(position := int(leg.position_at(step)), examples)
        number = min(start, position - leg.position) // leg.batch_size
        return Batch(epoch, slice(start, min(start + leg.batch_size, examples)), number)

    def batches(self, step: int) -> Iterator[Batch]:
        return map(self.batch, count(step))

    def _index(self, step: Amount) -> int:
        return max(0, bisect_right(self._steps, step) - 1)

    @cached_property
    def _steps(self) -> list[int]:
        return [leg.step for leg in self.segments]

    @cached_property
    def _starts(self) -> dict[str, list[Amount]]:
        found: dict[str, list[Amount]] = {"samples": [0], "tokens": [0]}
        for leg, later in pairwise(self.segments):
            for unit, starts in found.items():
                read = leg.position_at(later.step) - leg.position
                starts.append(starts[-1] + read * leg.worth(unit))
        return found | {"ep": [leg.position * leg.worth("ep") for leg in self.segments]}
