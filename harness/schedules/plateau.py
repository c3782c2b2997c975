"""The schedule that lowers the rate when a metric stops improving."""

from __future__ import annotations

from dataclasses import dataclass

from harness.errors import check_float, check_int
from harness.monitor import Monitor
from harness.schedules.base import Curve, Frame, Schedule, fit_nested
from harness.schedules.decays import Constant

_SMALLEST_CUT = 1e-8  # torch's `eps`: a cut that changes the peak by less is not made


@dataclass(frozen=True)
class PlateauState:
    """What `Plateau` remembers between evaluations. Checkpoints store the fields by name."""

    factor: float = 1.0
    """The product of the cuts so far, which multiplies every rate."""
    best: float | None = None
    bad_evaluations: int = 0
    """How many evaluations in a row have failed to improve on `best`."""
    cooldown_left: int = 0
    """How many more evaluations are not to be counted as bad, after a cut."""


@dataclass(frozen=True, kw_only=True)
class Plateau(Schedule):
    """Cuts the rate when a metric stops improving, as torch's `ReduceLROnPlateau` does.

    The rate is multiplied by `factor` whenever more than `patience` evaluations in a row, after the
    warmup, fail to beat the best value of `monitor` by the share `threshold` of it. `mode` says
    whether `min` or `max` is better, and by default follows from the metric. The `cooldown`
    evaluations after a cut don't count as failures.

    The cuts multiply the rates of `schedule`, by default a constant. Their product never goes below
    `final_ratio`.

    >>> import torch
    >>> from harness import ScheduledLR
    >>> optimizer = torch.optim.SGD(torch.nn.Linear(4, 1).parameters(), lr=0.1)
    >>> scheduler = ScheduledLR(optimizer, Plateau(factor=0.5, patience=1), duration=100)
    >>> for val_loss in (2.0, 2.0, 2.0):
    ...     scheduler.observe(val_loss)
    >>> scheduler.get_last_lr()
    [0.05]
    """

    schedule: Schedule | None = None
    monitor: str = "val_loss"
    mode: str | None = None
    factor: float = 0.5
    threshold: float = 0.01
    patience: int = 5
    cooldown: int = 0
    final_ratio: float = 0.0

    def is_fixed(self) -> bool:
        return False

    @property
    def stated(self) -> str:
        """The monitor as the user gave it: `metric`, or `metric:mode`."""
        return self.monitor if self.mode is None else f"{self.monitor}:{self.mode}"

    @property
    def watched(self) -> Monitor:
        """The monitor with a direction: `mode`, or the one that its name implies, or else `min`."""
        return Monitor.parse("mode", self.stated, otherwise="min")

    def define(self, frame: Frame) -> Curve:
        """Return the curve without any cuts. The scheduler hook keeps those, and applies them."""
        _ = self.watched  # refuses an unknown mode now, and not at the first evaluation
        check_float("factor", self.factor, 0, 1, strict=True)
        check_float("threshold", self.threshold, 0, 1)
        check_float("final_ratio", self.final_ratio, 0, 1)
        check_int("patience", self.patience, 0)
        check_int("cooldown", self.cooldown, 0)
        schedule = Constant() if self.schedule is None else self.schedule
        return fit_nested("schedule", schedule, frame)

    def observe(self, state: PlateauState, value: float, peak: float) -> PlateauState:
        """Return the state after one more evaluation, at which the metric was `value`."""
        best = state.best
        bad_evaluations = state.bad_evaluations + 1
        if self._improves(value, best):
            best = value
            bad_evaluations = 0

        if state.cooldown_left:
            return PlateauState(state.factor, best, cooldown_left=state.cooldown_left - 1)
        if bad_evaluations <= self.patience:
            return PlateauState(state.factor, best, bad_evaluations)

        lowered = max(state.factor * self.factor, self.final_ratio)
        is_worthwhile = (state.factor - lowered) * peak > _SMALLEST_CUT
        factor = lowered if is_worthwhile else state.factor
        return PlateauState(factor, best, cooldown_left=self.cooldown)

    def _improves(self, value: float, best: float | None) -> bool:
        monitor = self.watched
        if best is None:
            return monitor.better(value, None)
        # torch's bar is on the wrong side of a negative best, where a flat metric would clear it.
        improves_away_from_zero = (monitor.mode == "max") == (best >= 0)
        if improves_away_from_zero:
            return monitor.better(value, best * (1 + self.threshold))
        return monitor.better(value, best * (1 - self.threshold))
