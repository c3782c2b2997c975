"""A run's past updates as seen from later ones, pooled in bins of age.

Age is the sum of the rates since, in units of the peak.

The law sums over every earlier update. Its kernel changes slowly with age, so updates of about the
same age can be taken together, and a loss then costs the same at any length of run.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_BINS, _YOUNGEST = 56, 0.2
_TINY = 1e-300


class Pools:
    """Each array has a row for each point at which a loss is wanted, and a column for each bin."""

    def __init__(
        self, runs: Sequence[tuple[Floats, NDArray[Any]]], widths: Floats | None = None
    ) -> None:
        """A run is its rates, and the updates after which a loss is wanted.

        With `widths`, each rate of a single run stands for that many updates, and is its own bin.
        """
        rates = np.concatenate([own for own, _ in runs])
        self._widths, self._logs = (
            1.0 if widths is None else widths,
            np.log(np.maximum(rates, _TINY)),
        )
        edges, start = [], 0
        for own, points in runs:
            count = np.asarray(points)[:, None] + 1
            cuts = (
                _cuts(own, count)
                if widths is None
                else np.maximum(count - np.arange(len(own) + 1), 0)
            )
            edges.append(start + cuts)
            start += len(own)
        self._edges = np.concatenate(edges)
        self.powers = lru_cache(4)(self._powers)
        sums = np.cumsum(rates * self._widths)
        before = sums - rates * (self._widths + 1) / 2
        mean = self._pooled(rates * before) / np.maximum(self._pooled(rates), _TINY)
        # Where the rates are tiny, rounding could put the mean outside its bin.
        first, last = before[self._edges[:, 1:] % len(rates)], before[self._edges[:, :-1] - 1]
        self.ages = np.maximum(sums[self._edges[:, :1] - 1] - np.clip(mean, first, last), 0)
        """The sum of the rates from each of a bin's updates on, as a mean weighted by rate."""

    def _powers(self, power: float) -> Floats:
        """The sum of the rates to that power."""
        return self._pooled(np.exp(power * self._logs))

    def _pooled(self, values: Floats) -> Floats:
        sums = np.concatenate([[0], np.cumsum(values * self._widths)])[self._edges]
        return np.asarray(sums[:, :-1] - sums[:, 1:])


def _cuts(rates: Floats, count: NDArray[Any]) -> NDArray[Any]:
    """From each count of updates back to 0, at ages that grow geometrically."""
    sums = np.cumsum(rates)
    now = sums[count - 1]
    ages = _YOUNGEST * np.maximum(now / _YOUNGEST, 1) ** np.linspace(0, 1, _BINS, endpoint=False)
    return np.hstack([count, np.searchsorted(sums, now - ages), 0 * count])
