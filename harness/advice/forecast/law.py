"""The law, and its fit.

    loss = L0 + A (sum_k lr_k^q)^-alpha + B sum_k lr_k^p (1 + C S_k)^-beta

S_k is the sum of the rates from update k on. The second term is progress.
The third is the noise of past updates, which later ones wash out. It is the shape of the bound of
Schaipp, Hägele, Taylor, Simsekli and Bach (arXiv 2501.18965), with its exponents set free.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares, nnls

from harness.advice.forecast.pools import Floats, Pools

_HUBER = 1e-3
"""Relative errors past this, or past the curves' noise, count by their size and not its square."""
_INDEPENDENT = 30
"""A curve's errors run in streaks, so all the points together count as this many."""


class Shape(NamedTuple):
    alpha: float = 0.5
    p: float = 1.75
    log_c: float = 6.0
    beta: float = 2.0
    q: float = 0.85


_LOWEST, _HIGHEST = Shape(0.05, 1, 0, 0.3, 0.2), Shape(1.5, 3, 12, 3, 1.5)
_USUAL, _SPREAD = Shape(), Shape(0.07, 0.3, 3, 1, 0.2)
"""A prior. Short or noisy curves fit many shapes alike, which part ways further on."""


class Points(NamedTuple):
    """A run's rates, and its losses after some of the updates."""

    rates: Floats
    steps: NDArray[Any]
    losses: Floats


@dataclass(frozen=True)
class Law:
    """Rates are counted in units of `peak`, and their sums in units of `peak` times `length`."""

    peak: float
    length: int
    shape: Shape = _USUAL
    weights: Sequence[float] = (0, 0, 0)
    """L0, A and B."""

    def losses(self, rates: Floats, steps: NDArray[Any], widths: Floats | None = None) -> Floats:
        """After each of those updates."""
        return np.asarray(self._terms(Pools([(rates / self.peak, steps)], widths)) @ self.weights)

    def errors(self, points: Points) -> Floats:
        return self.losses(points.rates, points.steps) / points.losses - 1

    @classmethod
    def fitted(cls, runs: Sequence[Points], start: Shape = _USUAL) -> Law:
        """The weights are solved exactly, inside a bounded search over the shape."""
        law = cls(max(float(run.rates.max()) for run in runs), max(len(run.rates) for run in runs))
        pools = Pools([(run.rates / law.peak, run.steps) for run in runs])
        losses = np.concatenate([run.losses for run in runs])
        bends = [np.diff(np.log(run.losses[len(run.losses) // 4 :]), 2) for run in runs]
        scale = max(_HUBER, float(np.median(abs(np.concatenate(bends)))))

        def solved(values: Floats) -> tuple[Law, Floats]:
            own = replace(law, shape=Shape(*map(float, values)))
            terms = own._terms(pools) / losses[:, None]
            sizes, trust = terms.max(0) + 1e-300, np.ones(len(losses))
            for _ in range(3):
                weights = nnls(terms / sizes * trust[:, None], trust)[0] / sizes
                errors = terms @ weights - 1
                trust = np.sqrt(scale / np.maximum(abs(errors), scale))
            return replace(own, weights=weights.tolist()), errors

        def residuals(values: Floats) -> Floats:
            sizes = abs(errors := solved(values)[1] / scale)
            robust = np.sign(errors) * np.sqrt(np.where(sizes < 1, sizes**2, 2 * sizes - 1))
            share = min(1, _INDEPENDENT / len(errors)) ** 0.5
            return np.concatenate([share * robust, (values - _USUAL) / _SPREAD])

        limits = {"ftol": 1e-4, "xtol": 1e-4, "max_nfev": 60}
        found = least_squares(
            residuals, start, bounds=(_LOWEST, _HIGHEST), x_scale=_SPREAD, **limits
        )
        return solved(found.x)[0]

    def _terms(self, pools: Pools) -> Floats:
        alpha, p, log_c, beta, q = self.shape
        progress = np.maximum(pools.powers(q).sum(1) / self.length, 1e-9) ** -alpha
        kernel = (1 + np.exp(log_c) / self.length * pools.ages) ** -beta
        return np.column_stack(
            [np.ones_like(progress), progress, (pools.powers(p) * kernel).sum(1)]
        )
