"""A run's past updates as seen from later ones, pooled in bins of age.

The laws sum over every earlier update. Their kernels change slowly with age, so updates of about
the same age can be taken together, and a loss then costs the same at any length of run.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

BINS = 48
_TINY = 1e-300


class Pools:
    """Each array has a row for each point at which a loss is wanted, and a column for each bin."""

    def __init__(self, runs: Sequence[tuple[Floats, NDArray[Any]]], widths: Floats | None = None) -> None:
        """A run is its rates, and the updates after which a loss is wanted.

        With `widths`, each rate of a single run stands for that many updates, and is its own bin.
        """
        self._rates = np.concatenate([rates for rates, _ in runs])
        self._widths = np.ones(len(self._rates)) if widths is None else widths
        edges, drops, start = [], [], 0
        for rates, points in runs:
            count = np.asarray(points)[:, None] + 1
            # The first bins hold one update each.
            ages = np.minimum(np.arange(BINS + 1) + np.rint(count ** np.linspace(0, 1, BINS + 1)) - 1, count)
            ages = np.minimum(np.arange(len(rates) + 1), count) if widths is not None else ages
            edges.append(start + count - ages.astype(np.int64))
            fall = np.diff(rates, prepend=rates[0]) * -1
            fall[: end_of_warmup(rates) + 1] = 0
            drops.append(fall)
            start += len(rates)
        self._edges, self._drops = np.concatenate(edges), np.concatenate(drops)
        self._logs = np.log(np.maximum(self._rates, _TINY))
        sums = np.cumsum(self._rates * self._widths)
        self._before = sums - self._rates * (self._widths + 1) / 2
        self._until = sums[self._edges[:, :1] - 1]
        self.powers = lru_cache(4)(self._powers)
        self.totals = lru_cache(4)(lambda power: self.powers(power).sum(1))

    @cached_property
    def ages(self) -> Floats:
        """The sum of the rates from each bin's updates on, as a mean weighted by their rates."""
        return self._since(self._rates)

    @cached_property
    def falls(self) -> tuple[Floats, Floats, Floats]:
        """How far the rate fell in each bin after the warmup, with the mean age and rate of that."""
        size = np.abs(self._drops)
        rates = self._pooled(size * self._rates) / np.maximum(self._pooled(size), _TINY)
        return self._pooled(self._drops), self._since(size), np.clip(rates, 1e-6, None)

    def _powers(self, power: float) -> Floats:
        """The sum of the rates to that power."""
        return self._pooled(np.exp(power * self._logs))

    def _since(self, weights: Floats) -> Floats:
        mean = self._pooled(weights * self._before) / np.maximum(self._pooled(weights), _TINY)
        first, last = self._before[self._edges[:, 1:] % len(self._before)], self._before[self._edges[:, :-1] - 1]
        return np.asarray(np.maximum(self._until - np.minimum(np.maximum(mean, first), last), 0))

    def _pooled(self, values: Floats) -> Floats:
        sums = np.concatenate([[0], np.cumsum(values * self._widths if values is not self._drops else values)])[self._edges]
        return np.asarray(sums[:, :-1] - sums[:, 1:])


def end_of_warmup(rates: Floats) -> int:
    """The update at which the rate first stops rising, once it is past half its peak."""
    start = int(np.argmax(rates >= rates.max() / 2))
    level = np.flatnonzero(np.diff(rates[start:]) < 0)
    return int(np.argmax(rates[: start + level[0] + 1] if level.size else rates))
