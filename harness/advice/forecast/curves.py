"""A loss curve: the rates of a run that was trained, and the losses that were measured in it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from harness.advice.forecast.arrays import Floats, Ints
from harness.advice.forecast.loss_columns import Split
from harness.report.entries import Entry

MAX_UPDATES = 10**7
"""The longest run that is read or forecast, since every update's rate is held in memory."""

_NEAR_PEAK = 0.99  # of the highest rate
_DECAYED = 0.8  # a rate at or below this share of the peak has fallen


@dataclass(frozen=True, eq=False)
class LossCurve:
    """A run that was trained, by the harness or by another trainer."""

    name: str
    rates: Floats
    """The learning rate of every update."""
    steps: Ints
    """The updates, counted from 0, after which the loss was measured."""
    losses: Floats
    metric: str
    """The name of the loss, such as `val_loss`."""
    entry: Entry | None = field(default=None, repr=False)
    """The run folder, or None for a curve that was read from a log."""
    steps_per_epoch: int | None = None
    """The length of an epoch, which is known if the run went past its first."""
    split: Split = "validation"
    """The set that the losses were measured on."""

    @property
    def peak(self) -> float:
        """The highest rate."""
        return float(self.rates.max())

    @property
    def warmup(self) -> int:
        """The number of updates in the warmup."""
        return warmup_length(self.rates)

    @property
    def decays(self) -> bool:
        """Whether the rate ever falls well below its peak, after the warmup."""
        lowest = self.rates[self.warmup :].min(initial=np.inf)
        return not lowest > _DECAYED * self.peak

    @property
    def diverged(self) -> bool:
        """Whether a loss is not finite, or the run ended as diverged."""
        if not np.isfinite(self.losses).all():
            return True
        return self.entry is not None and self.entry.result.status == "diverged"


def warmup_length(rates: Floats) -> int:
    """Count the updates up to and including the first local maximum that is about at the peak."""
    first_near_peak = int(np.argmax(rates >= _NEAR_PEAK * rates.max()))
    changes = np.diff(rates[first_near_peak:], append=0)
    further_rises = int(np.argmax(changes <= 0))
    return first_near_peak + further_rises + 1


def known_steps_per_epoch(curves: Iterable[LossCurve]) -> int | None:
    """Return the length of an epoch, if any of the curves shows it."""
    for curve in curves:
        if curve.steps_per_epoch:
            return curve.steps_per_epoch
    return None
