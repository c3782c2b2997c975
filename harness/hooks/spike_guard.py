"""Skip an update whose gradient is an outlier."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from harness.engine.hook import BuiltIn
from harness.errors import check_float, check_int

if TYPE_CHECKING:
    from harness.engine.loop import Engine

log = logging.getLogger(__name__)

_ENOUGH = 20
"""With fewer norms than this to go by, the bar is higher in proportion."""


class SpikeGuard(BuiltIn):
    """Skips an update whose loss or gradient is not finite, or whose gradient's norm is over
    `factor` times the largest of the last `window`. `patience` skips in a row end the run."""

    shareable = True

    def __init__(self, factor: float = 10, window: int = 100, patience: int = 10) -> None:
        self.factor = check_float("factor", factor, 1, strict=True)
        self.window, self.patience = check_int("window", window), check_int("patience", patience)
        self._norms: list[float] = []
        self._in_a_row = self._trained = 0
        self._cause = ""

    def on_gradients(self, engine: Engine) -> None:
        trained = sum(parameter.requires_grad for parameter in engine.groups.parameters)
        if trained != self._trained:  # a thaw makes the norm another quantity
            self._norms, self._trained = [], trained
        norm = float(engine.gradient_norm())
        loss = engine.world.all_reduce_sum(float(engine.record["loss"]))
        self._cause = self._fault(norm, loss)
        if self._cause:
            engine.skip_update()
            log.warning("skipped update %s: %s", f"{engine.step:,}", self._cause)
        elif norm:
            self._norms = [*self._norms, norm][-self.window :]
        self._in_a_row = self._in_a_row + 1 if self._cause else 0

    def on_step_end(self, engine: Engine) -> None:
        if self._in_a_row >= self.patience:
            from harness.engine.loop import Diverged

            raise Diverged(
                f"the spike guard skipped {self._in_a_row} updates in a row, up to step "
                f"{engine.step - 1}, at rate {engine.record['lr']:.4g} ({self._cause})"
            )

    def after_new_data(self) -> None:
        self._norms, self._in_a_row = [], 0

    def state_dict(self) -> dict[str, Any]:
        return {"norms": self._norms, "in_a_row": self._in_a_row, "trained": self._trained}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._norms, self._in_a_row = list(state["norms"]), state["in_a_row"]
        self._trained = state["trained"]

    def _fault(self, norm: float, loss: float) -> str:
        if not math.isfinite(loss):
            return f"the loss is {loss}"
        if not math.isfinite(norm):
            return "the gradient is not finite"
        if not self._norms:
            return ""
        times, leeway = norm / max(self._norms), min(_ENOUGH, self.window) / len(self._norms)
        if times <= self.factor * max(1, leeway):
            return ""
        return f"the gradient's norm, {norm:.3g}, is {times:,.0f} times the largest recent one"
