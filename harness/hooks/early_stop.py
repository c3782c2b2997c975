"""End a run that has stopped improving."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from harness.engine.hook import BuiltIn
from harness.errors import check_float, check_int

if TYPE_CHECKING:
    from harness.engine.loop import Engine


class EarlyStop(BuiltIn):
    """Stop after `patience` evaluations in a row that don't beat the best by `min_delta`."""

    shareable = True

    def __init__(self, patience: int = 5, min_delta: float = 0.0) -> None:
        self.patience, self.min_delta = (
            check_int("patience", patience),
            check_float("min_delta", min_delta),
        )
        self._best: float | None = None
        self._waited, self._monitor = 0, ""

    def on_eval_end(self, engine: Engine, metrics: Mapping[str, float]) -> None:
        value = metrics[engine.monitor.metric]
        if self._monitor != str(engine.monitor):  # a branch may watch another metric
            self._best, self._waited, self._monitor = None, 0, str(engine.monitor)
        self._waited += 1
        if engine.monitor.better(value, self._best, by=self.min_delta):
            self._best, self._waited = value, 0
        if self._waited >= self.patience:
            engine.stop_early()

    def after_new_data(self) -> None:
        self._best, self._waited = None, 0

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "waited": self._waited, "monitor": self._monitor}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._best, self._waited, self._monitor = state["best"], state["waited"], state["monitor"]
