"""How far into its data a run is after any update, when its batch size or its data changes.

Everything here is computed from the count of updates, so a resumed run finds its place without
replaying the batches before it. A count may be a fraction: half an update reads half a batch.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import count, pairwise
from typing import NamedTuple

from harness.clock.durations import NeedsData
from harness.errors import FullKeyError

Amount = Fraction | int
"""An exact count of updates, examples, tokens or epochs."""


class Segment(NamedTuple):
    """A stretch of a run that has one batch size and one training set.

    A *position* is the whole epochs so far times `examples`, plus the examples read of the current
    epoch. No batch spans two epochs, so an epoch may end on a short batch. With 10 examples in
    batches of 4:

        updates done    0   1   2    3    4    5    6
        position        0   4   8   10   14   18   20

    Checkpoints store the fields by position, so their order must not change.
    """

    step: int
    """The segment's first update."""
    batch_size: int
    examples: int | None = None
    """The examples in an epoch. None for a stream, which has no epochs."""
    tokens_per_example: int | None = None
    position: int = 0
    """The position at `step`, which may be in the middle of an epoch."""

    def position_at(self, step: Amount) -> Amount:
        """Return the position once the run has done `step` updates."""
        updates = step - self.step
        if not self.examples:
            return self.position + updates * self.batch_size
        epoch_end, updates_to_epoch_end, updates_per_epoch = self._epoch_layout(self.examples)
        if updates < updates_to_epoch_end:
            return min(self.position + updates * self.batch_size, epoch_end)
        epochs, updates_into_epoch = divmod(updates - updates_to_epoch_end, updates_per_epoch)
        examples_into_epoch = min(updates_into_epoch * self.batch_size, self.examples)
        return epoch_end + epochs * self.examples + examples_into_epoch

    def step_at(self, position: Amount) -> Fraction:
        """Return how many updates the run has done at `position`: the inverse of `position_at`."""
        if self.examples:
            epoch_end, updates_to_epoch_end, updates_per_epoch = self._epoch_layout(self.examples)
            if position >= epoch_end:
                epochs, examples_into_epoch = divmod(position - epoch_end, self.examples)
                epoch_start = self.step + updates_to_epoch_end + epochs * updates_per_epoch
                return epoch_start + Fraction(examples_into_epoch, self.batch_size)
        return self.step + Fraction(position - self.position, self.batch_size)

    def per_example(self, unit: str) -> Amount:
        """Return what one example adds to a count of `samples`, `tokens` or `ep`; 0 if unknown."""
        if unit == "samples":
            return 1
        if unit == "ep":
            return Fraction(1, self.examples) if self.examples else 0
        return self.tokens_per_example or 0

    def _epoch_layout(self, examples: int) -> tuple[int, int, int]:
        """Return the position at which the segment's first epoch ends, the updates that it takes
        to get there, and the updates in each whole epoch after that."""
        unread = examples - self.position % examples
        updates_to_epoch_end = math.ceil(unread / self.batch_size)
        updates_per_epoch = math.ceil(examples / self.batch_size)
        return self.position + unread, updates_to_epoch_end, updates_per_epoch


class Batch(NamedTuple):
    """The examples that one update reads."""

    epoch: int
    places: slice
    """Which part of that epoch's shuffled order it takes."""
    number: int
    """The batches before it since the start of the epoch or of the segment, whichever is later."""


@dataclass(frozen=True)
class BatchSchedule:
    """A run's segments, in order. The first begins at update 0, and the last goes on for ever.

    A run over 10 examples that makes 3 updates with batches of 2, and goes on with batches of 4,
    has `Segment(0, 2, 10)` and `Segment(3, 4, 10, position=6)`. Its batches hold 2, 2, 2, 4
    examples in the first epoch, and 4, 4, 2 in every later one.
    """

    segments: tuple[Segment, ...] = ()

    @cached_property
    def varies(self) -> bool:
        """Whether the run has more than one batch size."""
        return len({segment.batch_size for segment in self.segments}) > 1

    def segment(self, step: Amount) -> Segment:
        """Return the segment that update `step` belongs to."""
        return self.segments[self._index(step)]

    def before(self, step: int) -> BatchSchedule:
        """Return the schedule without the segments that begin at or after `step`."""
        return BatchSchedule(tuple(segment for segment in self.segments if segment.step < step))

    def with_batch(self, step: int, size: int) -> BatchSchedule:
        """Return a schedule that goes on in the same data with batches of `size` from `step` on."""
        current = self.segment(step)
        added = current._replace(
            step=step, batch_size=size, position=int(current.position_at(step))
        )
        earlier = self.before(step).segments
        if earlier:
            # A segment that changes nothing is left out, so that like runs have equal schedules.
            previous = earlier[-1]
            continued = previous._replace(step=step, position=int(previous.position_at(step)))
            if added == continued:
                return BatchSchedule(earlier)
        return BatchSchedule((*earlier, added))

    def with_data(self, step: int, examples: int | None, tokens: int | None) -> BatchSchedule:
        """Return a schedule that reads other data from `step` on, starting with a new epoch.

        The new data has `examples` examples of `tokens` tokens each. An epoch of the old data that
        is under way counts as finished.
        """
        current = self.segment(step)
        epochs_begun = 0
        if current.examples:
            epochs_begun = math.ceil(current.position_at(step) / current.examples)
        position = epochs_begun * (examples or 0)
        added = Segment(step, current.batch_size, examples, tokens, position)
        return BatchSchedule((*self.before(step).segments, added))

    def check_countable(self, key: str, unit: str) -> None:
        """Refuse the setting `key` unless the data of every segment can be counted in `unit`."""
        if all(segment.per_example(unit) for segment in self.segments):
            return
        lacking = "a known length" if unit == "ep" else "tokens: see data.tokens_per_example"
        cause = f"counts {unit}, and not all of the run's data has {lacking}"
        if key.startswith("data."):
            raise FullKeyError(key, cause)
        raise NeedsData(key, cause)

    def epoch(self, step: int) -> int:
        """Return the whole epochs completed after `step` updates; 0 in a stream."""
        segment = self.segment(step)
        if not segment.examples:
            return 0
        return int(segment.position_at(step)) // segment.examples

    def starts_epoch(self, step: int) -> bool:
        """Return whether update `step` is the first of an epoch."""
        segment = self.segment(step)
        if not segment.examples:
            return False
        return segment.position_at(step) % segment.examples == 0

    def measure(self, unit: str, step: Amount) -> Amount:
        """Return how many `samples`, `tokens` or `ep` the first `step` updates read."""
        index = self._index(step)
        segment = self.segments[index]
        examples_read = segment.position_at(step) - segment.position
        return self._amounts_at_starts[unit][index] + examples_read * segment.per_example(unit)

    def step_at(self, unit: str, amount: Amount) -> Fraction:
        """Return the updates that read `amount` of `unit`, unrounded: the inverse of `measure`."""
        amounts = self._amounts_at_starts[unit]
        index = max(0, bisect_right(amounts, amount) - 1)
        segment = self.segments[index]
        examples_to_read = Fraction(amount - amounts[index]) / segment.per_example(unit)
        step = segment.step_at(segment.position + examples_to_read)
        if index + 1 < len(self.segments):
            # New data skips the rest of an epoch. An amount in that gap is reached at the change.
            return min(step, Fraction(self.segments[index + 1].step))
        return step

    def batch(self, step: int) -> Batch:
        """Return the examples that update `step` reads."""
        segment = self.segment(step)
        examples = segment.examples or 1
        position = int(segment.position_at(step))
        epoch, start = divmod(position, examples)
        stop = min(start + segment.batch_size, examples)
        number = min(start, position - segment.position) // segment.batch_size
        return Batch(epoch, slice(start, stop), number)

    def batches(self, step: int) -> Iterator[Batch]:
        """Return the batches of update `step` and of all later ones, without end."""
        return map(self.batch, count(step))

    def _index(self, step: Amount) -> int:
        return max(0, bisect_right(self._first_steps, step) - 1)

    @cached_property
    def _first_steps(self) -> list[int]:
        return [segment.step for segment in self.segments]

    @cached_property
    def _amounts_at_starts(self) -> dict[str, list[Amount]]:
        """For each unit, how much of it has been read when each segment begins."""
        samples: list[Amount] = [0]
        tokens: list[Amount] = [0]
        for segment, following in pairwise(self.segments):
            examples_read = segment.position_at(following.step) - segment.position
            samples.append(samples[-1] + examples_read)
            tokens.append(tokens[-1] + examples_read * segment.per_example("tokens"))
        # Epochs are not summed, since one that new data cuts short counts as a whole one.
        epochs = [segment.position * segment.per_example("ep") for segment in self.segments]
        return {"samples": samples, "tokens": tokens, "ep": epochs}
