"""The best value of a swept number, between the grid's points, and how it moves with another."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from harness.clock import parse
from harness.errors import InputError
from harness.report.rows import CONFIDENCE, Row, amounts

if TYPE_CHECKING:
    from numpy.typing import NDArray

_DRAWS = 4000
_TAILS = [50 * (1 - CONFIDENCE), 50 * (1 + CONFIDENCE)]


@dataclass(frozen=True)
class Optimum:
    """A parabola's vertex, through the best point and its two neighbours."""

    value: float
    draws: NDArray[Any] = field(repr=False)
    """Where it would lie with other seeds. With one seed each, anywhere between the neighbours."""
    unit: str = ""

    @property
    def interval(self) -> tuple[float, float]:
        import numpy as np

        low, high = np.percentile(self.draws, _TAILS)
        return float(low), float(high)

    def __str__(self) -> str:
        low, high = (_short(end, self.unit) for end in self.interval)
        return f"{_short(self.value, self.unit)} ({low} to {high})"


def optimum(rows: Sequence[Row], key: str, sign: int) -> Optimum | str:
    """Of rows that differ only in `key`, or else why there is none. `sign` is 1 for a loss."""
    import numpy as np
    from scipy.special import fdtrc

    numbers = amounts(row.settings[key] for row in rows) or {}
    rows = sorted(rows, key=lambda row: numbers[row.settings[key]])
    done = [row for row in rows if row.complete]
    if len(done) < 3:
        return "is not bracketed: fewer than three of its values finished"
    freedom = sum(len(row.values) - 1 for row in done)
    if not np.ptp([row.mean for row in done]):
        return "is flat: all its values tie"
    if freedom and (noise := _variance(done)):
        grand = np.mean([value for row in done for value in row.values])
        between = sum(len(row.values) * (row.mean - grand) ** 2 for row in done) / (len(done) - 1)
        if fdtrc(len(done) - 1, freedom, between / noise) > 1 - CONFIDENCE:
            return "is flat: its values differ no more than the seeds do"
    at = min(range(len(done)), key=lambda i: sign * done[i].mean)
    if at in (0, len(done) - 1):
        side = "larger" if at else "smaller"
        return f"is not bracketed: no {side} value than {done[at].settings[key]} has finished"
    near = done[at - 1 : at + 2]
    x = np.array([numbers[row.settings[key]] for row in near])
    # Rates and lengths are swept in ratios, and then the curve is a parabola in their logarithm.
    is_even = x[0] < 0 or math.isclose(x[2] - x[1], x[1] - x[0], rel_tol=0.01)
    shift = 0 if x[0] else x[1] ** 2 / max(x[2], 2 * x[1])
    x = x if is_even else np.log(x + shift)
    means, rng = sign * np.array([row.mean for row in near]), np.random.default_rng(0)
    if freedom := sum(len(row.values) - 1 for row in near):
        errors = np.sqrt(_variance(near) / np.array([len(row.values) for row in near]))
        spread = np.sqrt(freedom / rng.chisquare(freedom, (_DRAWS, 1)))  # Student's, not normal
        draws = _vertex(x, means + errors * spread * rng.standard_normal((_DRAWS, 3)))
    else:
        draws = rng.uniform(x[0], x[2], _DRAWS)
    found = np.append(draws, _vertex(x, means[None]))
    found = found if is_even else np.maximum(np.exp(found) - shift, 0)
    return Optimum(float(found[-1]), found[:-1], _unit(near[1].settings[key]))


@dataclass(frozen=True)
class PowerLaw:
    """A straight line in the logarithms, through the optimum at each value of another key."""

    optima: dict[float, Optimum]

    def at(self, value: float) -> Optimum:
        import numpy as np

        slopes, levels = self._lines()
        found = np.exp(levels + slopes * math.log(value))
        return Optimum(float(found[-1]), found[:-1], next(iter(self.optima.values())).unit)

    @property
    def exponent(self) -> Optimum:
        slopes, _ = self._lines()
        return Optimum(float(slopes[-1]), slopes[:-1])

    def _lines(self) -> NDArray[Any]:
        """One for each draw, which also holds the optima's scatter about the line, and the fit."""
        import numpy as np

        x, rng = np.log([*self.optima]), np.random.default_rng(1)
        best = np.log([own.value for own in self.optima.values()])
        scatter = math.sqrt(
            ((np.polyval(np.polyfit(x, best, 1), x) - best) ** 2).sum() / max(1, len(x) - 2)
        )
        draws = [
            np.log(np.maximum(rng.permutation(own.draws), own.value / 100))
            for own in self.optima.values()
        ]
        noisy = np.array(draws) + scatter * rng.standard_normal((len(x), _DRAWS))
        return np.polyfit(x, np.column_stack([noisy, best]), 1)


def amount_like(flag: str, text: str, others: Sequence[str]) -> float:
    """`text` as a positive number, in the unit of the `others`."""
    found = amounts([text, *others])
    if not found or found[text] <= 0:
        raise InputError(flag, f"must be a number above 0, in the unit of {others[0]}, not {text}")
    return found[text]


def _variance(rows: Sequence[Row]) -> float:
    """Among seeds, pooled."""
    squares = sum((value - row.mean) ** 2 for row in rows for value in row.values)
    return squares / sum(len(row.values) - 1 for row in rows)


def _vertex(x: NDArray[Any], means: NDArray[Any]) -> Any:
    """For each row of three means: the lowest point of their parabola, between the outer two."""
    import numpy as np

    a, b, _ = np.polyfit(x - x[1], means.T, 2)
    ends = np.where(means[:, 0] < means[:, 2], x[0], x[2])
    return np.where(a > 0, np.clip(x[1] - b / (2 * np.where(a > 0, a, 1)), x[0], x[2]), ends)


def _unit(text: str) -> str:
    try:
        return parse("", text)[1]
    except InputError:
        return ""


def _short(value: float, unit: str) -> str:
    return f"{value:.0f}{unit}" if abs(value) >= 100 else f"{value:.3g}{unit}"
