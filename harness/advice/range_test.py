"""The learning-rate range test (Smith, arXiv 1506.01186).

A short run raises the rate at every update, until the loss blows up. This module has the hook that
records that run, and the rule that reads a peak rate off its curve.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

from harness.engine.hook import Hook

if TYPE_CHECKING:
    from harness.engine.loop import Engine

_BASELINE_UPDATES = 10  # the median loss of these first updates is the untrained model's
_BLOW_UP_UPDATES = 3  # this many losses in a row must be high, so that one spike is no blow-up
_MIN_UPDATES = 2 * _BASELINE_UPDATES
# The loss must fall by more than this many times its noise, and this share of its first value.
_MIN_FALL_IN_NOISES = 4
_MIN_RELATIVE_FALL = 0.02
_VALLEY_SHARE = 0.1  # the loss has left its valley once it has given back this share of its fall
_SAFETY_FACTOR = 10  # the suggestion is this many times lower than the highest bearable rate
_MARGIN_BELOW = 4  # a run's best peak may be this many times lower than the suggestion


class BlownUp(Exception):
    """The loss has blown up, which is how a range test is meant to end."""


class UntilDivergence(Hook):
    """A hook that records each update's rate and loss, and raises BlownUp when the loss does."""

    def __init__(self) -> None:
        self.rates: list[float] = []
        self.losses: list[float] = []

    def on_step_end(self, engine: Engine) -> None:
        """Record the loss, averaged over the ranks so that they all stop at the same update."""
        loss = statistics.fmean(engine.world.gather(float(engine.record["loss"])))
        if not math.isfinite(loss):
            raise BlownUp
        self.rates.append(engine.record["lr"])
        self.losses.append(loss)
        if len(self.losses) > _BASELINE_UPDATES:
            baseline = statistics.median(self.losses[:_BASELINE_UPDATES])
            limit = baseline + abs(baseline)  # twice the baseline, or 0 if that is negative
            if min(self.losses[-_BLOW_UP_UPDATES:]) > limit:
                raise BlownUp


def moving_median(losses: Sequence[float], half_width: int) -> list[float]:
    """Return a centred moving median, which neither lags nor is thrown by the final blow-up."""
    medians = []
    for index in range(len(losses)):
        window = losses[max(0, index - half_width) : index + half_width + 1]
        medians.append(statistics.median(window))
    return medians


def likely_range(suggestion: float) -> tuple[float, float]:
    """Return the rates between which to look for the best peak, given a test's suggestion.

    A long run may want less. A fine-tune may want all that the model bears.
    """
    low = float(f"{suggestion / _MARGIN_BELOW:.2g}")
    return low, float(f"{suggestion * _SAFETY_FACTOR:.2g}")


def suggest_peak(
    rates: Sequence[float], losses: Sequence[float], smooth: Sequence[float], planned: int
) -> float | str:
    """Return the peak rate that a range test suggests, or the reason why it supports none.

    `smooth` is the smoothed `losses`, and `planned` is the number of updates that the test would
    have made if the loss had not blown up.
    """
    if len(losses) < _MIN_UPDATES:
        return "the loss blew up at once. Try a lower --start"

    bottom = smooth.index(min(smooth))
    fall = smooth[0] - smooth[bottom]
    noise = statistics.median(abs(losses[index] - smooth[index]) for index in range(bottom + 1))
    if fall <= max(_MIN_FALL_IN_NOISES * noise, _MIN_RELATIVE_FALL * abs(smooth[0])):
        return (
            "the loss never fell by more than its noise. Try more "
            "--steps, or another --start and --end"
        )

    # Where the loss bottoms out says more about the test's length than about the rate. Where it
    # leaves the valley again is the highest rate that the model bears.
    valley_top = smooth[bottom] + _VALLEY_SHARE * fall
    valley_end = len(smooth) - 1
    for index in range(bottom, len(smooth)):
        if smooth[index] > valley_top:
            valley_end = index
            break
    if max(smooth[valley_end], losses[-1]) <= valley_top and len(losses) == planned:
        return "the loss never turned up again. Try a higher --end"
    return float(f"{rates[valley_end] / _SAFETY_FACTOR:.2g}")
