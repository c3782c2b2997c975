"""The clock under a changing batch, against a loop that reads examples one batch at a time."""

from fractions import Fraction
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.clock import Clock
from harness.clock.batches import BatchSchedule, Segment
from harness.errors import InputError
from harness.schedules import WSD, Chain, Constant, Eden, Explicit, Frame, Linear, Step

sizes = st.integers(1, 9)
ramps = st.lists(st.tuples(sizes, st.integers(0, 12)), min_size=1, max_size=4)


def units(examples, size, ramp, tokens=3):
    return Clock(0, -(-examples // size), size, examples, tokens, ramp=tuple(ramp))


def read(examples, size, ramp, updates):
    """Each update's (epoch, first place, end)."""
    wanted = [own for own, length in ramp for _ in range(length)] + [size] * updates
    epoch, place, found = 0, 0, []
    for own in wanted[:updates]:
        found.append((epoch, place, place := min(place + own, examples)))
        if place == examples:
            epoch, place = epoch + 1, 0
    return found


def seen(batches):
    return [0, *accumulate(end - start for _, start, end in batches)]


@given(st.integers(1, 30), sizes, ramps)
def test_batches_and_epochs_are_those_of_a_plain_reader(examples, size, ramp):
    clock, expected = (
        units(examples, size, ramp).with_duration("", 60),
        read(examples, size, ramp, 60),
    )
    found = map(BatchSchedule(clock.segments).batch, range(60))
    assert [(b.epoch, b.places.start, b.places.stop) for b in found] == expected
    assert [clock.epoch(k) for k in range(60)] == [epoch for epoch, _, _ in expected]
    assert [clock.starts_epoch(k) for k in range(60)] == [not start for _, start, _ in expected]


@given(st.integers(1, 30), sizes, ramps, st.integers(1, 50))
def test_a_length_in_samples_tokens_or_epochs_ends_where_that_many_are_read(
    examples, size, ramp, k
):
    counts, clock = seen(read(examples, size, ramp, 200)), units(examples, size, ramp)
    assert clock.with_duration("", f"{counts[k]}samples").total == k
    assert clock.with_duration("", f"{3 * counts[k]}tokens").total == k
    assert clock.with_duration("", "3ep").total == counts.index(3 * examples)


@given(
    st.integers(20, 60),
    sizes,
    st.lists(st.tuples(sizes, st.integers(1, 30)), min_size=1, max_size=3),
)
def test_a_percentage_is_of_the_unit_of_the_run(examples, size, ramp):
    clock = units(examples, size, [(own, f"{share}%") for own, share in ramp])
    ends = clock.ramp_ends("3000tokens")
    phases = [(own, b - a) for (own, _), a, b in zip(ramp, [0, *ends], ends, strict=False)]
    counts = seen(read(examples, size, phases, 1200))
    for end, share in zip(ends, accumulate(share for _, share in ramp), strict=True):
        assert abs(counts[end] - 10 * share) <= 9
    assert abs(counts[clock.with_duration("", "3000tokens").total] - 1000) <= size


@given(st.integers(10, 30), sizes, ramps)
def test_what_is_due_every_epoch_is_due_at_each_end_of_one(examples, size, ramp):
    due = units(examples, size, ramp).with_duration("", 60).every("", "1ep")
    expected = [end == examples for _, _, end in read(examples, size, ramp, 60)]
    assert [due(k) for k in range(1, 61)] == expected


def test_other_data_begins_a_new_epoch_and_the_tokens_go_on():
    pace = BatchSchedule((Segment(0, 4, 10, 3),)).with_data(
        4, 6, 5
    )  # 4, 4, 2, 4, and then 4, 2, 4, 2
    assert [pace.epoch(k) for k in range(8)] == [0, 0, 0, 1, 2, 2, 3, 3]
    assert pace.measure("tokens", 6) == 14 * 3 + 6 * 5
    assert (pace.step_at("ep", 4), pace.step_at("ep", Fraction(3, 2))) == (8, 4)


RAMPED = units(12, 6, [(2, "1ep")])  # epochs of 6 updates, and then of 2


def rates(schedule, duration="4ep"):
    clock = RAMPED.with_duration("duration", duration)
    return [*map(schedule.curve(Frame(clock)), range(clock.total))]


def test_a_schedule_counts_along_the_run_as_it_is_trained():
    by_epoch = [1] * 6 + [0.5] * 2 + [0.25] * 2 + [0.125] * 2
    assert rates(Step(interval="epoch", step_size=1, gamma=0.5)) == by_epoch
    phases = [[0.5**i, "1ep"] for i in range(4)]
    assert rates(Explicit(phases=phases)) == by_epoch
    assert rates(Explicit(phases=[[r, "5ep"] for r, _ in phases], stretch=True)) == by_epoch
    assert rates(WSD(warmup_steps=0, cooldown_steps="25%")) == [1] * 11 + [0.5]
    assert rates(Linear(warmup_steps="1ep", decay_steps="1ep"))[5:9] == [1, 1, 0.5, 0]
    chain = [
        {"schedule": Constant(), "duration": "1ep"},
        {"schedule": Constant(warmup_steps="1ep")},
    ]
    assert rates(Chain(phases=chain))[5:9] == [1, 0.5, 1, 1]
    assert rates(Eden(warmup_steps=0, lr_batches=1e9, lr_epochs=1))[5:7] == pytest.approx(
        [1, 2**-0.25]
    )


def test_a_period_that_is_no_fixed_number_of_updates_is_refused():
    with pytest.raises(InputError, match="step_size: 1ep is no fixed number"):
        rates(Step(step_size="1ep"))
