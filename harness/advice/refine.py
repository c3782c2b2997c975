"""Schedule refinement: Defazio, Cutkosky, Mehta and Mishchenko, arXiv 2310.07831."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import median_filter

WINDOW = 0.1
LATEST_PEAK = 0.75
"""A peak later than this share of the run means that the norms collapsed."""


@dataclass(frozen=True)
class Refined:
    rates: list[float]
    """With a maximum of 1."""
    fell_back: bool


def refine(norms: Sequence[float], power: int) -> Refined:
    """Rates in proportion to w[t] * sum(w[t+1:]), where w is the smoothed norm to the -`power`."""
    width = max(1, round(WINDOW * len(norms))) // 2 * 2 + 1
    # Repeating the first norm keeps its size, which gives the warmup. Mirroring the last ones keeps
    # a single noisy norm from deciding the end.
    padded = np.pad(np.pad(np.asarray(norms, float), (0, width), "symmetric"), (width, 0), "edge")
    smooth = median_filter(padded, width)[width:-width]
    if smooth.min() > 0:
        rates = _rates((smooth.min() / smooth) ** power)
        if rates.argmax() < LATEST_PEAK * len(rates):
            return Refined(rates.tolist(), fell_back=False)
    return Refined(_rates(np.ones(len(norms))).tolist(), fell_back=True)


def _rates(weights: NDArray[np.float64]) -> NDArray[np.float64]:
    later = np.append(np.cumsum(weights[:0:-1])[::-1], 0)
    rates: NDArray[np.float64] = weights * later
    return rates / float(rates.max())
