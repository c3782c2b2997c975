"""The clock of a run, which converts durations to counts of optimizer updates."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate

from harness.clock.batches import Amount, BatchSchedule, Segment
from harness.clock.durations import HALF, UPDATES, Duration, NeedsData, nearest_step, parse
from harness.clock.ramp import FittedRamp, fit_ramp
from harness.clock.sampled import SampledEpochs, fit_epochs
from harness.errors import InputError

MAX_UPDATES = 10**11


@dataclass(frozen=True)
class Clock:
    """A run's length in updates, with what is needed to convert other units to updates.

    A clock is first made from the sizes of the data, and `with_duration` then gives it a length:

        clock = Clock(steps_per_epoch=50).with_duration("trainer.duration", "4ep")
        clock.total                        # 200
        clock.steps("warmup_steps", "5%")  # 10

    A method's `key` is the name of the setting, which a refusal quotes.
    """

    total: int = 0
    """The run's length in updates."""
    steps_per_epoch: int | None = None
    batch_size: int | None = None
    examples: int | None = None
    """The examples in an epoch. None for a stream, or if the data has not been measured."""
    tokens_per_example: int | None = None
    counts_epochs: bool = False
    """Whether it ticks once an epoch, so that its "updates" are epochs: see `in_epochs`."""
    ramp: tuple[tuple[int, Duration], ...] = ()
    """Phases of (batch size, duration). `batch_size` and `steps_per_epoch` hold after them."""
    since: int = 0
    """The update at which this run was branched from another."""
    past: BatchSchedule | None = None
    """A branch's batches up to `since`, unless they follow from its own settings."""
    batch_schedule: BatchSchedule | None = None
    """Set by `with_duration`, unless the batch size and the data are the same throughout."""
    unit: str = UPDATES
    """The unit of the run's length. With a `batch_schedule`, a percentage is a share in it."""
    origin: int = 0
    """Where in the run this clock's update 0 lies. It is 0 except on the clock of a `phase`."""
    sampled: SampledEpochs | None = None
    """The epochs, if a sampler decides them. `steps_per_epoch` is then that of the first."""
    is_estimate: bool = False
    """Whether each of a sampler's epochs is taken to be as long as the first, and not counted."""

    # Clocks made from this one.

    def with_sampler(self, sampled: SampledEpochs) -> Clock:
        """Return this clock for the epochs that a sampler gives."""
        batch_size = 1 if sampled.counts_batches else self.batch_size or 1
        examples = sampled.length(0)
        return replace(
            self,
            sampled=sampled,
            batch_size=batch_size,
            examples=examples,
            steps_per_epoch=math.ceil(examples / batch_size),
        )

    def with_duration(self, key: str, duration: Duration) -> Clock:
        """Return this clock for a run of the given length."""
        _, unit = parse(key, duration)
        if unit == "%":
            raise InputError(key, "a run's length can't be a share of itself: use updates or ep")
        clock = self
        self._check_unit(key, unit)
        varying = None
        if self.sampled and self.sampled.may_vary and not self.is_estimate:
            varying = self.sampled
        if self.ramp or self.past or varying:
            batches = self._fit_ramp(key, duration).batch_schedule
            if varying:
                batches = fit_epochs(key, batches, varying, parse(key, duration), self.since)
            changes = len(batches.segments) > 1
            clock = replace(self, batch_schedule=batches if changes else None, unit=unit)
        return replace(clock, total=clock.steps(key, duration, at_least=1))

    def phase(self, start: int, length: int) -> Clock:
        """Return a clock on which the `length` updates from `start` on are the whole run."""
        return replace(self, total=length, origin=self.origin + start)

    def in_epochs(self, key: str) -> Clock:
        """Return a clock for the same run that ticks once an epoch."""
        return Clock(self.epochs_begun(key, self.total), steps_per_epoch=1, counts_epochs=True)

    # Durations in updates.

    def steps(self, key: str, duration: Duration, at_least: int = 0) -> int:
        """Convert a duration that begins with the run to the nearest whole number of updates."""
        steps = nearest_step(self.exact_steps(key, duration))
        if steps < at_least:
            unit = "epoch" if self.counts_epochs else "update"
            raise InputError(key, f"must be at least {at_least} {unit}, and {duration} is {steps}")
        return steps

    def exact_steps(self, key: str, duration: Duration, start: Amount = 0) -> Fraction:
        """Convert a duration that begins after `start` updates to updates, without rounding."""
        amount, unit = parse(key, duration)
        self._check_unit(key, unit)
        is_whole_epochs = unit in (UPDATES, "ep") and amount.denominator == 1
        if self.counts_epochs and unit != "%" and not is_whole_epochs:
            raise InputError(key, f"with interval=epoch lengths are whole epochs, not {duration}")
        if self._depends_on_start(duration):
            steps = self.steps_to_read(key, amount, unit, start)
        else:
            steps = self._steps_at_fixed_batch_size(key, amount, unit)
        if steps > MAX_UPDATES:
            raise InputError(key, f"{duration} is past the limit of {MAX_UPDATES:,} updates")
        return steps

    def exact_steps_at_end(self, key: str, duration: Duration) -> Fraction:
        """Convert a duration that ends with the run to updates, without rounding."""
        if not self._depends_on_start(duration):
            return self.exact_steps(key, duration)
        amount, unit = parse(key, duration)
        self._check_unit(key, unit)
        return -self.steps_to_read(key, -amount, unit, start=self.total)

    def phase_ends(self, key: str, durations: Sequence[Duration], stretch: bool) -> list[Fraction]:
        """Return the unrounded update at which each of some consecutive phases ends.

        With `stretch`, they keep their proportions and the last one ends with the run. In a run of
        100 updates, `[10, 30]` end at 10 and 40, or stretched at 25 and 100.
        """
        ends = []
        end = Fraction(0)
        for index, duration in enumerate(durations):
            end += self.exact_steps(f"{key}[{index}]", duration, start=end)
            ends.append(end)
        if not stretch:
            return ends

        amounts, units = zip(*(parse(key, duration) for duration in durations), strict=True)
        if len(set(units)) == 1 and self._depends_on_start(durations[0]):
            # Stretched in their own unit, so that phases of equal epochs still have equal epochs.
            unit = units[0]
            scale = self.length_in(unit) / sum(amounts)
            return [self.steps_to_read(key, amount * scale, unit) for amount in accumulate(amounts)]
        scale = self.total / ends[-1]
        return [end * scale for end in ends]

    @property
    def counts_batches(self) -> bool:
        """Whether a batch sampler decides the batches, so that their sizes are unknown."""
        return self.sampled is not None and self.sampled.counts_batches

    @property
    def typical_batch_size(self) -> int | None:
        """`batch_size` or, under a batch sampler, the size of the first batch."""
        return self.sampled.first_batch_size() if self.sampled else self.batch_size

    def _check_unit(self, key: str, unit: str) -> None:
        if self.counts_batches and unit in ("samples", "tokens"):
            cause = f"counts {unit}, and a batch sampler's batches have no fixed size"
            raise InputError(key, f"{cause}. Count in updates or ep")

    def _steps_at_fixed_batch_size(self, key: str, amount: Fraction, unit: str) -> Fraction:
        if unit == UPDATES:
            return amount
        if unit == "%":
            return amount * self.total / 100
        if unit == "ep":
            return amount * self.epoch_length(key)
        if self.batch_size is None:
            raise NeedsData(key, f"{unit} need a known batch size. Count in updates")
        samples = amount
        if unit == "tokens":
            if self.tokens_per_example is None:
                raise NeedsData(
                    key,
                    "this data has no tokens, or no fixed number in an example. Count in samples "
                    "or, with data=jsonl or dataset, set data.tokens_per_example",
                )
            samples = amount / self.tokens_per_example
        if self.examples is None:
            return samples / self.batch_size
        # An epoch may end on a short batch, so whole epochs are counted first.
        epochs, samples_into_epoch = divmod(samples, self.examples)
        return epochs * self.epoch_length(key) + samples_into_epoch / self.batch_size

    # Things that repeat.

    def period(self, key: str, duration: Duration) -> int:
        """Return the updates in a period, and refuse one whose length would change with time."""
        if self._depends_on_start(duration):
            raise InputError(
                key,
                f"{duration} is no fixed number of updates, since the batch size or the data "
                "changes during this run, or its epochs differ in length. Count in updates, or "
                "use interval=epoch",
            )
        return self.first_period(key, duration)

    def first_period(self, key: str, duration: Duration) -> int:
        """Return the updates in the run's first period. One too short for an update takes one."""
        steps = self.exact_steps(key, duration)
        if steps == 0:
            raise InputError(key, "must be above 0")
        return max(1, nearest_step(steps))

    def every(self, key: str, duration: Duration | None) -> Callable[[int], bool]:
        """Return a test of whether something that recurs every `duration` is due after k updates.

        With None it is never due. If the batch size changes, it is due at the update nearest to
        each multiple of the duration: with epochs of 6, 2 and 2 updates, `1ep` is due at 6, 8, 10.
        """
        if duration is None:
            return lambda step: False
        period = self.first_period(key, duration)
        batches = self.batch_schedule
        if batches is None or not self._depends_on_start(duration):
            return lambda step: step % period == 0
        amount, unit = self._resolve_percentage(*parse(key, duration))

        def periods_begun(step: Amount) -> int:
            return math.ceil(batches.measure(unit, step) / amount)

        return lambda step: periods_begun(step + HALF) > periods_begun(step - HALF)

    # Epochs.

    def epoch_length(self, key: str) -> int:
        """Return `steps_per_epoch`, or refuse `key` if the data has no epochs."""
        if self.steps_per_epoch is None:
            raise NeedsData(key, "needs epochs, and the data has no known length. Count in updates")
        return self.steps_per_epoch

    def epoch(self, step: int) -> int:
        """Return the whole epochs completed after `step` updates; 0 throughout a stream."""
        batches = self.batch_schedule
        if batches:
            return batches.epoch(self.origin + step) - batches.epoch(self.origin)
        return step // self.steps_per_epoch if self.steps_per_epoch else 0

    def starts_epoch(self, step: int) -> bool:
        """Return whether update `step` is the first of an epoch."""
        if self.batch_schedule:
            return self.batch_schedule.starts_epoch(self.origin + step)
        return self.steps_per_epoch is not None and step % self.steps_per_epoch == 0

    def epoch_start(self, key: str, epoch: int) -> int:
        """Return the first update of an epoch. Both are counted from 0."""
        batches = self.batch_schedule
        if batches is None or epoch <= 0:
            return epoch * self.epoch_length(key)
        batches.check_countable(key, "ep")
        epoch_of_run = batches.epoch(self.origin) + epoch
        return int(batches.step_at("ep", epoch_of_run)) - self.origin

    def epochs_begun(self, key: str, updates: int) -> int:
        """Return how many epochs the first `updates` updates reach into, finished or not."""
        self.epoch_start(key, 1)  # refuses data that has no epochs
        if updates == 0:
            return 0
        return self.epoch(updates - 1) + 1

    # Runs in which the batch size or the data changes.

    @property
    def segments(self) -> tuple[Segment, ...]:
        """The run's stretches of one batch size and one training set. Most runs have one."""
        if self.batch_schedule:
            return self.batch_schedule.segments
        return (self._only_segment(),)

    def ramp_ends(self, duration: Duration) -> list[int]:
        """Return the update at which each phase of the batch ramp ends, in a run of that length."""
        if not self.ramp:
            return []
        return self._fit_ramp("duration", duration).phase_ends

    def steps_to_read(self, key: str, amount: Fraction, unit: str, start: Amount = 0) -> Fraction:
        """Return the unrounded updates that read `amount` of `unit`, after `start` updates.

        A negative amount counts backwards from `start`, and gives a negative result.
        """
        amount, unit = self._resolve_percentage(amount, unit)
        batches = BatchSchedule(self.segments)
        batches.check_countable(key, unit)
        if amount == 0:
            return Fraction(0)
        start_in_run = self.origin + start
        already_read = batches.measure(unit, start_in_run)
        return batches.step_at(unit, already_read + amount) - start_in_run

    def length_in(self, unit: str) -> Fraction:
        """Return the run's length in `ep`, `samples`, `tokens` or `%`."""
        if unit == "%":
            return Fraction(100)
        batches = BatchSchedule(self.segments)
        at_start = batches.measure(unit, self.origin)
        at_end = batches.measure(unit, self.origin + self.total)
        return Fraction(at_end - at_start)

    def _depends_on_start(self, duration: Duration) -> bool:
        """Return whether the updates in a duration depend on where in the run it begins.

        Under a batch ramp an early epoch has more updates than a late one. So has an early 10%,
        if the run's length is in epochs, but not if it is in updates.
        """
        _, unit = parse("", duration)
        if unit == "%":
            unit = self.unit
        return self.batch_schedule is not None and unit != UPDATES

    def _resolve_percentage(self, amount: Fraction, unit: str) -> tuple[Fraction, str]:
        """Express a percentage in the unit of the run's length: 10% of `30ep` is `3ep`."""
        if unit != "%":
            return amount, unit
        return amount * self.length_in(self.unit) / 100, self.unit

    def _only_segment(self) -> Segment:
        """Return the segment of a run in which neither the batch size nor the data changes."""
        return Segment(0, self.batch_size or 1, self.examples, self.tokens_per_example)

    def _fit_ramp(self, key: str, duration: Duration) -> FittedRamp:
        if self.batch_size is None:
            raise NeedsData("data.batch_ramp", "needs the data's size")
        return fit_ramp(
            self.past or BatchSchedule((self._only_segment(),)),
            self.ramp,
            final_batch_size=self.batch_size,
            run_length=parse(key, duration),
            branch_step=self.since,
        )


@contextmanager
def epochs_from_argument(steps_per_epoch: int | None) -> Iterator[Clock]:
    """Give a clock to a Python caller, who passes an epoch's length and has no data to measure.

    A duration inside the block that needs the data is refused with advice that suits that caller.
    """
    try:
        yield Clock(steps_per_epoch=steps_per_epoch)
    except NeedsData as error:
        raise InputError(error.key, "count in updates, or pass steps_per_epoch for ep") from error
