"""Search for the schedule with the lowest forecast, and for the ordinary one nearest to it."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import numpy as np
from scipy.optimize import minimize

from harness.advice.forecast.law import Law
from harness.advice.forecast.pools import Floats
from harness.schedules.decays import SHAPES

_KNOTS = np.array([0, 0.15, 0.3, 0.42, 0.54, 0.64, 0.73, 0.81, 0.88, 0.93, 0.97, 1])
"""As shares of the updates after the warmup. They lie closer where the rate changes most."""
_BLOCKS = 200


def best_rates(law: Law, total: int, warmup: int, peaks: tuple[float, float]) -> Floats:
    """A linear warmup to a peak in that range, then lines between knots that never rise."""
    knots = np.concatenate([[-1], warmup - 1 + _KNOTS * (total - warmup)])
    # The search sees blocks of updates, which are short at the end, where each one tells.
    ends = np.concatenate(
        [total + 1 - np.geomspace(1, total, _BLOCKS), np.linspace(0, total, _BLOCKS), [warmup]]
    )
    edges = np.unique(np.rint(ends))
    middles, widths, last = (
        (edges[1:] + edges[:-1] - 1) / 2,
        np.diff(edges),
        np.array([len(edges) - 2]),
    )

    def rates(ratios: Floats, steps: Floats) -> Floats:
        """The first ratio is the peak's, and each other a knot's to the one before."""
        return np.asarray(np.interp(steps, knots, [0, *peaks[1] * np.cumprod(ratios)]))

    def loss(ratios: Floats) -> float:
        return 1000 * float(np.log(law.losses(rates(ratios, middles), last, widths)[0]))

    linear = np.concatenate([[1], (1.01 - _KNOTS[1:]) / (1.01 - _KNOTS[:-1])])
    bounds = [(peaks[0] / peaks[1], 1), *[(0, 1)] * (len(_KNOTS) - 1)]
    found = minimize(loss, linear, bounds=bounds, method="L-BFGS-B", options={"maxiter": 100})
    return rates(found.x, np.arange(total, dtype=float))


def nearest_option(rates: Floats, warmup: int) -> dict[str, object]:
    """The overrides of the shipped option whose rates lie nearest, at the same peak and warmup."""
    share = np.linspace(0, 1, 200, endpoint=False)
    wanted = rates[(warmup + share * (len(rates) - warmup)).astype(int)] / rates.max()
    options = _options(share, 1 - warmup / len(rates))
    return min(options, key=lambda option: float(abs(option[1] - wanted).mean()))[0]


def _options(share: Floats, decaying: float) -> Iterator[tuple[dict[str, object], Floats]]:
    for (name, shape), floor in product(SHAPES.items(), (0, 0.1)):
        if name != "sqrt":
            yield (
                {"scheduler": name, "scheduler.final_ratio": floor},
                floor + (1 - floor) * np.vectorize(shape)(share),
            )
        for percent in range(10, int(100 * decaying), 10):
            progress = np.maximum(1 - (1 - share) * decaying * 100 / percent, 0)
            settings = {
                "scheduler.shape": name,
                "scheduler.cooldown_steps": f"{percent}%",
                "scheduler.final_ratio": floor,
            }
            yield (
                {"scheduler": "wsd", **settings},
                floor + (1 - floor) * np.vectorize(shape)(progress),
            )
