"""Look over a whole curve: its landmarks, and what is probably a mistake."""

from __future__ import annotations

import math
from dataclasses import dataclass

from harness.errors import FullKeyError
from harness.schedules.base import Curve

_SAMPLES = 20_000


def check_rate(step: int, rate: float) -> float:
    if not 0 <= rate < math.inf:
        cause = (
            f"gives update {step:,} the rate {rate:.4g}, and a rate must be finite and at least 0"
        )
        raise FullKeyError("scheduler", cause)
    return rate


@dataclass(frozen=True)
class Survey:
    """A curve's value at every update, or in a long run at a sample that has every boundary."""

    curve: Curve
    total: int
    steps: list[int]
    rates: list[float]

    @classmethod
    def of(cls, curve: Curve, total: int) -> Survey:
        edges = [curve.warmup, curve.end or 0, total, *(k for k, _ in curve.marks)]
        near = (k + shift for k in edges for shift in (-1, 0, 1))
        steps = sorted(
            {*range(0, total, -(-total // _SAMPLES)), *(k for k in near if 0 <= k < total)}
        )
        return cls(curve, total, steps, [check_rate(k, curve(k)) for k in steps])

    def landmarks(self) -> list[tuple[int, str]]:
        curve, last = self.curve, self.total - 1
        marks = [(0, "first"), (self.steps[self.rates.index(max(self.rates))], "peak")]
        marks += [(curve.warmup, "after warmup"), *curve.marks, (curve.end or 0, "holds")]
        labels: dict[int, list[str]] = {}
        for i, (k, label) in enumerate([*marks, (last, "last")]):
            if i < 2 or label == "last" or 0 < k <= last:
                labels.setdefault(k, []).append(label)
        return [(k, ", ".join(labels[k])) for k in sorted(labels)]

    def warnings(self) -> list[str]:
        curve, total, highest = self.curve, self.total, max(self.rates)
        found = list(curve.notes)
        spans = zip(self.steps, [*self.steps[1:], total], self.rates, strict=True)
        idle = [(k, end - k) for k, end, rate in spans if rate == 0]
        if idle:
            count = sum(length for _, length in idle)
            about = "about " if len(self.steps) < total and count > 1 else ""
            found.append(
                f"{about}{count:,} of {total:,} updates at rate zero, from step {idle[0][0]:,}"
            )
        share = highest / curve.peak if curve.peak else 1
        if curve.warmup > total:
            reached = f": it reaches {share:.1%} of the peak" if curve.peak else ""
            found.append(
                f"the warmup, {curve.warmup:,} updates, is longer than the run, {total:,}{reached}"
            )
        elif share < 0.999:
            found.append(
                f"the peak, {curve.peak:.4g}, is never reached: "
                f"the highest rate is {share:.1%} of it"
            )
        if (
            curve.end is not None
            and curve.warmup <= total < curve.end
            and curve(curve.end) != curve(total - 1)
        ):
            found.append(
                f"the decay is cut short: the run ends at rate {self.rates[-1]:.4g}, "
                f"{curve.end - total:,} updates before the schedule does"
            )
        return found
