"""Durations converted to updates, in a run whose batch size never changes."""

import pytest

from harness.clock import Clock
from harness.errors import InputError

CLOCK = Clock(total=200, steps_per_epoch=23, batch_size=64, examples=1437, tokens_per_example=10)


@pytest.mark.parametrize(
    ("duration", "steps"),
    [
        (500, 500),
        (1e4, 10_000),
        ("1e4", 10_000),
        ("2ep", 46),
        ("2 EP", 46),
        ("0.5ep", 12),
        ("5%", 10),
        ("0.25%", 1),
        ("0.2%", 0),
        ("640samples", 10),
        ("143700samples", 2300),
        ("6400tokens", 10),
    ],
)
def test_durations_resolve_exactly_with_halves_rounded_up(duration, steps):
    assert CLOCK.steps("key", duration) == steps


@pytest.mark.parametrize(
    ("duration", "message"),
    [
        (0.1, "10%"),
        (2.5, "2.5ep"),
        (-1, "negative"),
        (float("nan"), "not a duration"),
        (True, "not a duration"),
        (None, "not a duration"),
        ("5 days", "not a duration"),
        (10**12, "limit"),
        ("1e999999999", "not a duration"),
    ],
)
def test_bad_durations_are_refused_by_key(duration, message):
    with pytest.raises(InputError, match=f"key: .*{message}"):
        CLOCK.steps("key", duration)


def test_epochs_are_refused_without_a_length():
    with pytest.raises(InputError, match="no known length"):
        Clock(10).steps("key", "1ep")
