"""A trial is a whole run, shrunk to fewer updates. Its config is the run's, with `trial.updates`.

All that happens at some point of the run happens at the same share of the trial. These functions
shrink the parts of a plan that count updates. The schedule's part is `Curve.shrunk`.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise

from harness.clock import Clock, nearest_step
from harness.engine.hook import Hook
from harness.engine.trainer import Intervals, Trainer
from harness.hooks import EarlyStop, Thaw


@dataclass(frozen=True)
class Shrinking:
    """Turns the run that `trainer` describes into one of `updates` updates."""

    trainer: Trainer
    full_clock: Clock
    updates: int

    def intervals(self, units: Clock, keeps_evaluations: bool) -> Intervals:
        """Return the trial's intervals. It is evaluated at its end, or as often as the run."""
        eval_every = None
        if keeps_evaluations and self.trainer.eval_every is not None:
            period = self.full_clock.first_period("eval_every", self.trainer.eval_every)
            eval_every = self._step(period)
        trainer = replace(
            self.trainer,
            duration=self.updates,
            eval_every=eval_every,
            stop_at=None,
            keep_at=None,
            checkpoint_every=None,
        )
        return trainer.intervals(replace(units, ramp=self._ramp(units)))

    def hooks(self, hooks: Mapping[str, Hook]) -> dict[str, Hook]:
        """Return the hooks, with any thaw moved. A trial is whole, so it has no early stop."""
        remaining = {}
        for name, hook in hooks.items():
            if isinstance(hook, EarlyStop):
                continue
            if isinstance(hook, Thaw):
                hook = copy.copy(hook)
                hook.at = self._step(self.full_clock.steps(f"hooks.{name}.at", hook.at))
            remaining[name] = hook
        return remaining

    def _ramp(self, units: Clock) -> tuple[tuple[int, int], ...]:
        ends = [self._step(end) for end in units.ramp_ends(self.trainer.length)]
        phases = []
        for (batch_size, _), (start, end) in zip(units.ramp, pairwise([0, *ends]), strict=True):
            if end > start:
                phases.append((batch_size, end - start))
        return tuple(phases)

    def _step(self, full_step: int) -> int:
        return max(1, nearest_step(Fraction(full_step * self.updates, self.full_clock.total)))
