"""The law: a formula for the loss after an update, in terms of all the rates so far.

    loss = L0  +  A (sum_k lr_k^q / T)^-alpha  +  B sum_k lr_k^p (1 + C S_k / T)^-beta
           floor  progress                        noise

The sums run over the updates k so far. `lr_k` is the rate of update k, divided by the highest rate
that was fitted. `S_k` is the sum of those from update k on, which is called the update's age. `T`
is the length of the longest fitted run. These two scales only keep the parameters of a like size
from one set of runs to the next.

The floor is the loss that no training removes. Progress falls as the rates add up. Each update also
leaves noise behind, which later updates wash out: that is why a decay lowers the loss. The formula
has the shape of the bound of Schaipp, Hägele, Taylor, Simsekli and Bach (arXiv 2501.18965), with
its exponents set free.

The loss is linear in L0, A and B, the `weights`. The other five parameters are its `Shape`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from harness.advice.forecast.age_bins import AgeBins
from harness.advice.forecast.arrays import Floats, Ints

_MIN_PROGRESS = 1e-9  # keeps the loss finite while all the rates so far are 0


class Shape(NamedTuple):
    """The parameters in which the law is not linear. The defaults are typical values."""

    alpha: float = 0.5
    """How fast the loss falls with progress."""
    p: float = 1.75
    """How an update's noise grows with its rate."""
    log_c: float = 6.0
    """The natural logarithm of C. Noise starts to fade at an age of T / C."""
    beta: float = 2.0
    """How fast noise fades from then on."""
    q: float = 0.85
    """How an update's progress grows with its rate. Below 1, twice the rate gains less."""


TYPICAL_SHAPE = Shape()


class Points(NamedTuple):
    """A run's rate at every update, and its losses after the updates in `steps`."""

    rates: Floats
    steps: Ints
    losses: Floats


@dataclass(frozen=True)
class Law:
    """The module's formula, with values for its parameters."""

    peak: float
    """The rate that all rates are divided by."""
    length: int
    """T."""
    shape: Shape = TYPICAL_SHAPE
    weights: Sequence[float] = (0, 0, 0)
    """L0, A and B."""

    def losses(self, rates: Floats, steps: Ints, widths: Floats | None = None) -> Floats:
        """Return the loss after each of `steps`, in a run with these rates.

        With `widths`, each rate stands for a block of that many updates, and `steps` counts blocks.
        """
        bins = AgeBins([(rates / self.peak, steps)], widths)
        return np.asarray(self.terms(bins) @ self.weights)

    def relative_errors(self, points: Points) -> Floats:
        """Return how far the law lies above each measured loss, as a share of that loss."""
        return self.losses(points.rates, points.steps) / points.losses - 1

    def terms(self, bins: AgeBins) -> Floats:
        """Return the three terms without their weights, as columns, with a row for each step."""
        alpha, p, log_c, beta, q = self.shape
        rate_sum = bins.power_sums(q).sum(axis=1) / self.length
        progress = np.maximum(rate_sum, _MIN_PROGRESS) ** -alpha
        share_of_noise_left = (1 + np.exp(log_c) / self.length * bins.ages) ** -beta
        noise = (bins.power_sums(p) * share_of_noise_left).sum(axis=1)
        return np.column_stack([np.ones_like(progress), progress, noise])
