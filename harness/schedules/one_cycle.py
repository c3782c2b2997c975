"""The one-cycle policy, for the rate and the momentum."""

from __future__ import annotations

from dataclasses import dataclass

from harness.clock import Duration
from harness.errors import check_bool, check_float
from harness.schedules.base import Curve, Frame, Rule, Schedule
from harness.schedules.decays import half_cosine


@dataclass(frozen=True, kw_only=True)
class OneCycle(Schedule):
    """Rises to the peak and falls again, along two half cosines, as torch's `OneCycleLR` does.

    The rate starts at the peak divided by `div_factor`, and reaches the peak on the warmup's last
    update. On the run's last update it is the starting rate divided by `final_div_factor`.

    With `cycle_momentum`, the momentum (or Adam's beta1) moves the other way: from `max_momentum`
    down to `base_momentum` at the peak, and back.

    >>> curve = OneCycle(warmup_steps=3, cycle_momentum=False).bind(6)
    >>> [round(curve(k), 3) for k in range(6)]
    [0.04, 0.52, 1.0, 0.75, 0.25, 0.0]
    """

    warmup_steps: Duration = "30%"
    div_factor: float = 25.0
    final_div_factor: float = 1e4
    cycle_momentum: bool = True
    base_momentum: float = 0.85
    max_momentum: float = 0.95

    def has_own_warmup(self) -> bool:
        return True

    def define(self, frame: Frame) -> Curve:
        peak_step = max(0, frame.warmup - 1)
        last_step = max(frame.clock.total - 1, peak_step + 1)

        def cycle(initial: float, at_peak: float, final: float) -> Rule:
            def at(k: int) -> float:
                if k < peak_step:
                    return at_peak + (initial - at_peak) * half_cosine(k / peak_step)
                p = min(1, (k - peak_step) / (last_step - peak_step))
                return final + (at_peak - final) * half_cosine(p)

            return at

        initial_rate = frame.peak / check_float("div_factor", self.div_factor, 1)
        final_rate = initial_rate / check_float("final_div_factor", self.final_div_factor, 1)
        max_momentum = check_float("max_momentum", self.max_momentum, 0, 1)
        base_momentum = check_float("base_momentum", self.base_momentum, 0, max_momentum)

        fields = {}
        if check_bool("cycle_momentum", self.cycle_momentum) and frame.is_rate:
            name = "beta1" if "beta1" in frame.optimizer else "momentum"
            fields[name] = cycle(max_momentum, base_momentum, max_momentum)
        rate = cycle(initial_rate, frame.peak, final_rate)
        return Curve(rate, peak=frame.peak, end=last_step, fields=fields)
