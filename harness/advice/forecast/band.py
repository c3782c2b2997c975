"""The band around a forecast, which aims to hold the true loss nine times in ten.

It is a rule of thumb, tuned on published loss curves and on a small GPT's. As a share of the loss,
its half-width is

    sqrt(0.004^2 + (3.5 e)^2) * (1 + later)  +  0.1 * earlier  +  the doubts' widenings

`e` is the fit's mean relative error. `later` counts the doublings by which a step lies past the
longest fitted run. `earlier` counts the halvings by which the sum of the rates so far falls short
of that at the first fitted point: the law does not describe the first fall of the loss.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from harness.advice.forecast.arrays import Floats, Ints
from harness.advice.forecast.doubts import Doubt
from harness.advice.forecast.law import Points

_MIN_HALF_WIDTH = 0.004
_FIT_ERROR_FACTOR = 3.5
_WIDENING_PER_HALVING = 0.1
_MAX_HALVINGS = 20  # which keeps the band finite while the rates so far are 0


def band_half_widths(
    rates: Floats, steps: Ints, fitted: Sequence[Points], fit_error: float, doubts: Sequence[Doubt]
) -> Floats:
    """Return the module's half-width after each of `steps`, for a schedule with these rates."""
    longest_run = max(len(points.rates) for points in fitted)
    later = np.log2(np.maximum((steps + 1) / longest_run, 1))

    first_fitted_sum = min(points.rates[: points.steps[0] + 1].sum() for points in fitted)
    rate_sums = np.maximum(np.cumsum(rates)[steps], first_fitted_sum / 2**_MAX_HALVINGS)
    earlier = np.log2(np.maximum(first_fitted_sum / rate_sums, 1))

    base = math.hypot(_MIN_HALF_WIDTH, _FIT_ERROR_FACTOR * fit_error)
    widening = sum(doubt.widening for doubt in doubts)
    return np.asarray(base * (1 + later) + _WIDENING_PER_HALVING * earlier + widening)
