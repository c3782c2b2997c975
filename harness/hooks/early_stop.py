"""End a run that has stopped improving."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from harness.engine.hook import BuiltIn
from harness.errors import check_float, check_int

if TYPE_CHECKING:
    from harness.engine.loop import Engine


class EarlyStop(BuiltIn):
    """A hook that ends the run when the metric `trainer.monitor` has stopped improving.

    The run ends after `patience` evaluations in a row that don't beat the best value so far by
    `min_delta`.

    >>> hooks = {"early_stop": EarlyStop(patience=3, min_delta=0.001)}  # for harness.fit
    """

    shareable = True

    def __init__(self, patience: int = 5, min_delta: float = 0.0) -> None:
        self.patience = check_int("patience", patience)
        self.min_delta = check_float("min_delta", min_delta)
        self._best: float | None = None
        self._evaluations_since_best = 0
        self._monitor = ""

    def on_eval_end(self, engine: Engine, metrics: Mapping[str, float]) -> None:
        """Compare the monitored metric with the best, and stop if patience has run out."""
        value = metrics[engine.monitor.metric]
        if self._monitor != str(engine.monitor):  # a branch may watch another metric
            self._monitor = str(engine.monitor)
            self._forget_best()
        if engine.monitor.better(value, self._best, by=self.min_delta):
            self._best = value
            self._evaluations_since_best = 0
        else:
            self._evaluations_since_best += 1
        if self._evaluations_since_best >= self.patience:
            engine.stop_early()

    def after_new_data(self) -> None:
        """Start afresh, since a best value on other data is no guide."""
        self._forget_best()

    def state_dict(self) -> dict[str, Any]:
        """Return the best value, the evaluations since, and the metric that they are of."""
        return {
            "best": self._best,
            "waited": self._evaluations_since_best,
            "monitor": self._monitor,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._best = state["best"]
        self._evaluations_since_best = state["waited"]
        self._monitor = state["monitor"]

    def _forget_best(self) -> None:
        self._best = None
        self._evaluations_since_best = 0
