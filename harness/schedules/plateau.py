"""Lower the rate when a metric stops improving."""

from __future__ import annotations

from dataclasses import dataclass

from harness.errors import check_float, check_int
from harness.monitor import Monitor
from harness.schedules.base import Curve, Frame, Schedule, member
from harness.schedules.decays import Constant

_SMALLEST_CUT = 1e-8  # torch's `eps`: a cut that changes the peak by less is not made


@dataclass(frozen=True)
class PlateauState:
    factor: float = 1.0
    best: float | None = None
    bad_evaluations: int = 0
    cooldown_left: int = 0


@dataclass(frozen=True, kw_only=True)
class Plateau(Schedule):
    """As torch's ReduceLROnPlateau: a factor on `schedule`, cut when a metric stalls."""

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
    def watched(self) -> Monitor:
        """The metric, with `mode` or else the direction that its name suggests."""
        return Monitor.parse("mode", self.stated, otherwise="min")

    @property
    def stated(self) -> str:
        return self.monitor if self.mode is None else f"{self.monitor}:{self.mode}"

    def define(self, frame: Frame) -> Curve:
        Monitor.parse("mode", self.stated, otherwise="min")
        check_float("factor", self.factor, 0, 1, strict=True)
        check_float("threshold", self.threshold, 0, 1)
        check_float("final_ratio", self.final_ratio, 0, 1)
        check_int("patience", self.patience, 0)
        check_int("cooldown", self.cooldown, 0)
        return member("schedule", Constant() if self.schedule is None else self.schedule, frame)

    def observe(self, state: PlateauState, value: float, peak: float) -> PlateauState:
        """The state after one more evaluation."""
        factor, best, bad = state.factor, state.best, state.bad_evaluations + 1
        if self._improves(value, best):
            best, bad = value, 0
        if state.cooldown_left:
            return PlateauState(factor, best, 0, state.cooldown_left - 1)
        if bad <= self.patience:
            return PlateauState(factor, best, bad)
        cut = max(factor * self.factor, self.final_ratio)
        worthwhile = (factor - cut) * peak > _SMALLEST_CUT
        return PlateauState(cut if worthwhile else factor, best, 0, self.cooldown)

    def _improves(self, value: float, best: float | None) -> bool:
        watched = self.watched
        if best is None:
            return watched.better(value, None)
        # torch's bar is on the wrong side of a negative best, where a flat metric would clear it.
        further = (watched.mode == "max") == (best >= 0)
        return watched.better(value, best * (1 + self.threshold if further else 1 - self.threshold))
