"""Pool a run's past updates into bins of age, so that the law's sums are cheap.

Seen from update t, the age of an earlier update k is S_k, the sum of the rates from k to t. The
law's noise term sums `lr_k^p * kernel(S_k)` over every k up to t. The kernel changes slowly with
age, so updates of about the same age can be taken together:

    sum over the bins of  (the bin's sum of lr_k^p) * kernel(the bin's mean age)

The bins widen geometrically with age, and there are 57 at any length of run. The result is within
0.1% of the direct sum. All rates here are in units of the peak.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from harness.advice.forecast.arrays import Floats, Ints

_INNER_EDGES = 56
_YOUNGEST_EDGE = 0.2  # the age at which the first bin ends: a fifth of an update at the peak
_TINY = 1e-300  # stands in for 0 under a logarithm or a division


class AgeBins:
    """The past updates of some runs, binned anew for each step at which a loss is wanted.

    `ages` and `power_sums()` have a row for each such step, run after run, and a column for each
    bin, the youngest first.

    Args:
        runs: For each run, its rates and the steps after which a loss is wanted.
        widths: For a single run that comes in blocks of updates, each block's number of updates.
            There is then one rate for each block, steps count blocks, and each block is a bin.
    """

    def __init__(self, runs: Sequence[tuple[Floats, Ints]], widths: Floats | None = None) -> None:
        # The runs are laid end to end. A sum over a bin is a difference of two running totals, in
        # which the earlier runs cancel.
        rates = np.concatenate([run_rates for run_rates, _ in runs])
        self._log_rates = np.log(np.maximum(rates, _TINY))
        self._widths = 1.0 if widths is None else widths
        self._edges = _bin_edges(runs, in_blocks=widths is not None)
        """Bin j of row i holds the updates from `edges[i, j + 1]` up to before `edges[i, j]`."""
        self.ages = self._mean_ages(rates)
        """The mean age of each bin's updates, weighted by their rates."""
        # This goes over every update, and a fit asks for it hundreds of times. Most of those
        # repeat the last powers, since the fit's finite differences move one parameter at a time.
        self.power_sums = lru_cache(maxsize=4)(self._power_sums)

    def _power_sums(self, power: float) -> Floats:
        """Return each bin's sum of its rates to that power."""
        return self._sum_per_bin(np.exp(power * self._log_rates))

    def _sum_per_bin(self, values: Floats) -> Floats:
        """Sum a value for each update over each bin."""
        running_totals = np.concatenate([[0], np.cumsum(values * self._widths)])
        at_edges = running_totals[self._edges]
        return np.asarray(at_edges[:, :-1] - at_edges[:, 1:])

    def _mean_ages(self, rates: Floats) -> Floats:
        # An update's age is the running total of the rates now, less the total before that update.
        total_after = np.cumsum(rates * self._widths)
        total_before = total_after - rates * (self._widths + 1) / 2  # for a block, its mean
        total_now = total_after[self._edges[:, :1] - 1]

        bin_weights = np.maximum(self._sum_per_bin(rates), _TINY)
        mean_before = self._sum_per_bin(rates * total_before) / bin_weights
        # Where the rates are tiny, rounding could put the mean outside its bin. The indices of an
        # empty bin may wrap around, which does no harm, as its sums are 0.
        oldest = total_before[self._edges[:, 1:] % len(rates)]
        youngest = total_before[self._edges[:, :-1] - 1]
        mean_before = np.clip(mean_before, oldest, youngest)
        return np.asarray(np.maximum(total_now - mean_before, 0))


def _bin_edges(runs: Sequence[tuple[Floats, Ints]], in_blocks: bool) -> Ints:
    """Return a row of falling edges for each step, as indices into the runs laid end to end."""
    edges = []
    offset = 0
    for rates, steps in runs:
        updates_done = np.asarray(steps)[:, None] + 1
        if in_blocks:
            run_edges = np.maximum(updates_done - np.arange(len(rates) + 1), 0)
        else:
            run_edges = _geometric_edges(rates, updates_done)
        edges.append(offset + run_edges)
        offset += len(rates)
    return np.concatenate(edges)


def _geometric_edges(rates: Floats, updates_done: Ints) -> Ints:
    """Return edges from each count of updates back to 0, at ages that grow geometrically."""
    running_totals = np.cumsum(rates)
    total_now = running_totals[updates_done - 1]  # which is also the age of the first update
    age_ratio = np.maximum(total_now / _YOUNGEST_EDGE, 1)
    ages = _YOUNGEST_EDGE * age_ratio ** np.linspace(0, 1, _INNER_EDGES, endpoint=False)
    inner_edges = np.searchsorted(running_totals, total_now - ages)
    return np.hstack([updates_done, inner_edges, np.zeros_like(updates_done)])
