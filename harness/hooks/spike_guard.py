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

_ENOUGH_NORMS = 20
"""With fewer recent norms than this to go by, the threshold is higher in proportion."""


class SpikeGuard(BuiltIn):
    """A hook that skips an update whose loss or gradient is not finite, or is a spike.

    A spike is a gradient whose norm is over `factor` times the largest of the last `window` norms.
    After `patience` skips in a row, the run ends as diverged.

    >>> hooks = {"spike_guard": SpikeGuard(factor=5)}  # for harness.fit
    """

    shareable = True

    def __init__(self, factor: float = 10, window: int = 100, patience: int = 10) -> None:
        self.factor = check_float("factor", factor, 1, strict=True)
        self.window = check_int("window", window)
        self.patience = check_int("patience", patience)
        self._recent_norms: list[float] = []
        self._skips_in_a_row = 0
        self._trainable_count = 0
        self._skip_reason: str | None = None

    def on_gradients(self, engine: Engine) -> None:
        """Skip the update if it is an outlier, and otherwise remember its gradient's norm."""
        trainable_count = sum(parameter.requires_grad for parameter in engine.groups.parameters)
        if trainable_count != self._trainable_count:  # a thaw makes the norm another quantity
            self._trainable_count = trainable_count
            self._recent_norms = []

        norm = float(engine.gradient_norm())
        # The sum is the same on every rank, so that all of them skip together.
        loss = engine.world.all_reduce_sum(float(engine.record["loss"]))
        self._skip_reason = self._reason_to_skip(norm, loss)
        if self._skip_reason:
            engine.skip_update()
            log.warning("skipped update %s: %s", f"{engine.step:,}", self._skip_reason)
            self._skips_in_a_row += 1
            return

        self._skips_in_a_row = 0
        if norm != 0:  # beside a norm of zero, any other would be a spike
            # This makes a new list, since a state that is waiting to be saved may hold the old one.
            self._recent_norms = [*self._recent_norms, norm][-self.window :]

    def on_step_end(self, engine: Engine) -> None:
        """End the run as diverged, if too many updates in a row have been skipped."""
        if self._skips_in_a_row >= self.patience:
            from harness.engine.loop import Diverged

            raise Diverged(
                f"the spike guard skipped {self._skips_in_a_row} updates in a row, up to step "
                f"{engine.step - 1}, at rate {engine.record['lr']:.4g} ({self._skip_reason})"
            )

    def after_new_data(self) -> None:
        """Start afresh, since the norms on other data are no guide."""
        self._recent_norms = []
        self._skips_in_a_row = 0

    def state_dict(self) -> dict[str, Any]:
        """Return the recent norms, the skips in a row, and how many parameters the norms cover."""
        return {
            "norms": self._recent_norms,
            "in_a_row": self._skips_in_a_row,
            "trained": self._trainable_count,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._recent_norms = list(state["norms"])
        self._skips_in_a_row = state["in_a_row"]
        self._trainable_count = state["trained"]

    def _reason_to_skip(self, norm: float, loss: float) -> str | None:
        """Return why this update should be skipped, or None if it should not."""
        if not math.isfinite(loss):
            return f"the loss is {loss}"
        if not math.isfinite(norm):
            return "the gradient is not finite"
        if not self._recent_norms:
            return None
        ratio = norm / max(self._recent_norms)
        leeway = max(1, min(_ENOUGH_NORMS, self.window) / len(self._recent_norms))
        if ratio <= self.factor * leeway:
            return None
        return f"the gradient's norm, {norm:.3g}, is {ratio:,.0f} times the largest recent one"
