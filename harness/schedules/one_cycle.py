"""The one-cycle policy, for the rate and the momentum."""

from __future__ import annotations

from dataclasses import dataclass

from harness.clock import Duration
from harness.errors import check_bool, check_float
from harness.schedules.base import Curve, Frame, Rule, Schedule
from harness.schedules.decays import half_cosine


@dataclass(frozen=True, kw_only=True)
class OneCycle(Schedule):
    """As torch's OneCycleLR: a cosine up to the peak at k = W-1, then one down to the end."""

    warmup_steps: Duration = "30%"
    div_factor: float = 25.0
    final_div_factor: float = 1e4
    cycle_momentum: bool = True
    base_momentum: float = 0.85
    max_momentum: float = 0.95

    def has_own_warmup(self) -> bool:
        return True

    def define(self, frame: Frame) -> Curve:
        top = max(0, frame.warmup - 1)
        last = max(frame.clock.total - 1, top + 1)

        def cycle(first: float, middle: float, final: float) -> Rule:
            def at(k: int) -> float:
                if k < top:
                    return middle + (first - middle) * half_cosine(k / top)
                return final + (middle - final) * half_cosine(min(1, (k - top) / (last - top)))

            return at

        start = frame.peak / check_float("div_factor", self.div_factor, 1)
        end = start / check_float("final_div_factor", self.final_div_factor, 1)
        high = check_float("max_momentum", self.max_momentum, 0, 1)
        low = check_float("base_momentum", self.base_momentum, 0, high)
        name = "beta1" if "beta1" in frame.optimizer else "momentum"
        cycles = check_bool("cycle_momentum", self.cycle_momentum) and frame.is_rate
        return Curve(
            cycle(start, frame.peak, end),
            peak=frame.peak,
            end=last,
            fields={name: cycle(high, low, high)} if cycles else {},
        )
