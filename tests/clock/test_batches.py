"""The clock under a changing batch, against a loop that reads examples one batch at a time."""

from fractions import Fraction
from itertools import accumulate, pairwise
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.clock import Clock
from harness.clock.batches import BatchSchedule, Segment
from harness.errors import InputError
from harness.schedules import WSD, Chain, Constant, Eden, Explicit, Frame, Linear, Step

TOKENS_PER_EXAMPLE = 3
MAX_BATCH_SIZE = 9

batch_sizes = st.integers(1, MAX_BATCH_SIZE)
ramps = st.lists(st.tuples(batch_sizes, st.integers(0, 12)), min_size=1, max_size=4)


class ReadBatch(NamedTuple):
    epoch: int
    start: int
    stop: int


def ramped_clock(examples, batch_size, ramp):
    """Return a clock that has no length yet."""
    return Clock(
        steps_per_epoch=len(range(0, examples, batch_size)),
        batch_size=batch_size,
        examples=examples,
        tokens_per_example=TOKENS_PER_EXAMPLE,
        ramp=tuple(ramp),
    )


def read_one_by_one(examples, batch_size, ramp, updates):
    """Return what each update reads, for a ramp of (batch size, updates)."""
    sizes = []
    for size, length in [*ramp, (batch_size, updates)]:
        sizes += [size] * length
    batches = []
    epoch = start = 0
    for size in sizes[:updates]:
        stop = min(start + size, examples)
        batches.append(ReadBatch(epoch, start, stop))
        start = stop
        if stop == examples:
            epoch += 1
            start = 0
    return batches


def samples_read(batches):
    """Return the samples that have been read after 0, 1, 2... updates."""
    return [0, *accumulate(batch.stop - batch.start for batch in batches)]


@given(st.integers(1, 30), batch_sizes, ramps)
def test_batches_and_epochs_are_those_of_a_plain_reader(examples, batch_size, ramp):
    clock = ramped_clock(examples, batch_size, ramp).with_duration("", 60)
    schedule = BatchSchedule(clock.segments)
    for k, expected in enumerate(read_one_by_one(examples, batch_size, ramp, 60)):
        batch = schedule.batch(k)
        assert (batch.epoch, batch.places.start, batch.places.stop) == expected
        assert clock.epoch(k) == expected.epoch
        assert clock.starts_epoch(k) == (expected.start == 0)


@given(st.integers(1, 30), batch_sizes, ramps, st.integers(1, 50))
def test_a_length_in_samples_tokens_or_epochs_ends_where_that_many_are_read(
    examples, batch_size, ramp, k
):
    samples = samples_read(read_one_by_one(examples, batch_size, ramp, 200))
    clock = ramped_clock(examples, batch_size, ramp)
    assert clock.with_duration("", f"{samples[k]}samples").total == k
    assert clock.with_duration("", f"{TOKENS_PER_EXAMPLE * samples[k]}tokens").total == k
    assert clock.with_duration("", "3ep").total == samples.index(3 * examples)


@given(
    st.integers(20, 60),
    batch_sizes,
    st.lists(st.tuples(batch_sizes, st.integers(1, 30)), min_size=1, max_size=3),
)
def test_a_percentage_is_of_the_unit_of_the_run(examples, batch_size, ramp):
    duration = "3000tokens"  # 1000 samples, so 1% is 10 of them
    clock = ramped_clock(examples, batch_size, [(size, f"{percent}%") for size, percent in ramp])
    ends = clock.ramp_ends(duration)
    lengths = [end - start for start, end in pairwise([0, *ends])]
    ramp_in_updates = [(size, length) for (size, _), length in zip(ramp, lengths, strict=True)]
    samples = samples_read(read_one_by_one(examples, batch_size, ramp_in_updates, 1200))

    percents_done = accumulate(percent for _, percent in ramp)
    for end, percent in zip(ends, percents_done, strict=True):
        assert abs(samples[end] - 10 * percent) <= MAX_BATCH_SIZE
    total = clock.with_duration("", duration).total
    assert abs(samples[total] - 1000) <= batch_size


@given(st.integers(10, 30), batch_sizes, ramps)
def test_what_is_due_every_epoch_is_due_at_each_end_of_one(examples, batch_size, ramp):
    is_due = ramped_clock(examples, batch_size, ramp).with_duration("", 60).every("", "1ep")
    batches = read_one_by_one(examples, batch_size, ramp, 60)
    assert [is_due(k) for k in range(1, 61)] == [batch.stop == examples for batch in batches]


def test_other_data_begins_a_new_epoch_and_the_tokens_go_on():
    # Batches of 4, 4, 2, 4 from the first data, and then of 4, 2, 4, 2 from the second.
    first = Segment(step=0, batch_size=4, examples=10, tokens_per_example=3)
    schedule = BatchSchedule((first,)).with_data(step=4, examples=6, tokens=5)
    assert [schedule.epoch(k) for k in range(8)] == [0, 0, 0, 1, 2, 2, 3, 3]
    assert schedule.measure("tokens", 6) == 14 * 3 + 6 * 5
    assert schedule.step_at("ep", 4) == 8
    assert schedule.step_at("ep", Fraction(3, 2)) == 4


def rates(schedule):
    """Return a schedule's rates in a run of four epochs, which have 6, 2, 2 and 2 updates."""
    clock = ramped_clock(12, 6, [(2, "1ep")]).with_duration("duration", "4ep")
    curve = schedule.curve(Frame(clock))
    return [curve(k) for k in range(clock.total)]


def test_a_schedule_counts_along_the_run_as_it_is_trained():
    halved_each_epoch = [1] * 6 + [0.5] * 2 + [0.25] * 2 + [0.125] * 2
    assert rates(Step(interval="epoch", step_size=1, gamma=0.5)) == halved_each_epoch
    assert rates(Explicit(phases=[[0.5**i, "1ep"] for i in range(4)])) == halved_each_epoch
    stretched = Explicit(phases=[[0.5**i, "5ep"] for i in range(4)], stretch=True)
    assert rates(stretched) == halved_each_epoch

    assert rates(WSD(warmup_steps=0, cooldown_steps="25%")) == [1] * 11 + [0.5]
    assert rates(Linear(warmup_steps="1ep", decay_steps="1ep"))[5:9] == [1, 1, 0.5, 0]
    phases = [
        {"schedule": Constant(), "duration": "1ep"},
        {"schedule": Constant(warmup_steps="1ep")},
    ]
    assert rates(Chain(phases=phases))[5:9] == [1, 0.5, 1, 1]
    eden = Eden(warmup_steps=0, lr_batches=1e9, lr_epochs=1)
    assert rates(eden)[5:7] == pytest.approx([1, 2**-0.25])


def test_a_period_that_is_no_fixed_number_of_updates_is_refused():
    with pytest.raises(InputError, match="step_size: 1ep is no fixed number"):
        rates(Step(step_size="1ep"))
