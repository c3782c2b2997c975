"""The rule that drops settings after a round. It compares only those that stand alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

from harness.schedules import Curve

Name = TypeVar("Name")

ROUNDS = (1 / 4, 1 / 2)
"""Where they end, as shares of the run. A last one ends one update short of it."""
FEWEST_FINALISTS = 2
_LEEWAY = 1.3
_SAMPLES = 200


@dataclass(frozen=True)
class Standing:
    """A setting at the end of a round."""

    score: tuple[float, ...]
    """Lower is better. The later numbers break ties."""
    is_warming: bool = False
    used: float = 1.0
    """The share of all its rates' sum that it has had."""
    height: float = 0.0
    """Its rate as a share of its peak: a decay that is still to come will lower its loss."""

    @classmethod
    def on(
        cls, curve: Curve, total: int, step: int, score: tuple[float, ...], since: int = 0
    ) -> Standing:
        """Branches are judged on what they have done `since` they left their trunk."""
        before, whole = (
            [curve(since + int((i + 0.5) * (end - since) / _SAMPLES)) for i in range(_SAMPLES)]
            for end in (step, total)
        )
        peak = max(*before, *whole) or 1
        used = (step - since) * fmean(before) / ((total - since) * fmean(whole) or 1)
        return cls(score, step < curve.warmup * 1.25, used, curve(step - 1) / peak)

    def may_be_judged_by(self, other: Standing) -> bool:
        """Not by one that has had much more of its training, or of its decay."""
        return (
            not self.is_warming
            and other.used <= _LEEWAY * self.used
            and _LEEWAY * other.height >= self.height
        )


def losers(
    standings: Mapping[Name, Standing],
    ratio: float,
    is_fair: Callable[[Standing, Standing], bool] = Standing.may_be_judged_by,
    fewest: int = 1,
) -> dict[Name, tuple[int, int]]:
    """Those outside the best 1/`ratio` of their fair rivals, with their place among how many."""
    found = {}
    for name, own in standings.items():
        rivals = [other for other in standings.values() if other is own or is_fair(own, other)]
        place = 1 + sum(other.score < own.score for other in rivals)
        if place > max(fewest, math.ceil(len(rivals) / ratio)):
            found[name] = (place, len(rivals))
    return found
