"""Search for the schedule with the lowest forecast, and for the shipped option nearest to it.

The schedules that are searched have a linear warmup, and then straight lines between twelve knots.
They are described by twelve ratios: that of the peak to the highest peak allowed, and then that of
each knot's rate to the one before. Bounding the ratios by 1 is all it takes to keep the rate from
rising again, so L-BFGS-B can minimise the law's final loss over them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
from scipy.optimize import minimize

from harness.advice.forecast.arrays import Floats
from harness.advice.forecast.law import Law
from harness.schedules.decays import SHAPES

_KNOTS = np.array([0, 0.15, 0.3, 0.42, 0.54, 0.64, 0.73, 0.81, 0.88, 0.93, 0.97, 1])
"""As shares of the updates after the warmup. They lie closer where the rate changes most."""
_BLOCK_EDGES = 200  # of each of two kinds, evenly and geometrically spaced
_OBJECTIVE_SCALE = 1000  # schedules differ by thousandths, too little for the search's tolerances

_COMPARED_POINTS = 200  # at which a shipped option's rates are compared with the best ones
_FINAL_RATIOS = (0, 0.1)
_COOLDOWN_STEP_PERCENT = 10


def best_rates(law: Law, total: int, warmup: int, peak_range: tuple[float, float]) -> Floats:
    """Return the rate of each of `total` updates that gives the lowest final loss under `law`."""
    lowest_peak, highest_peak = peak_range
    # The warmup starts from a rate of 0 at step -1, so that the first update's rate is above 0.
    knot_steps = np.concatenate([[-1], warmup - 1 + _KNOTS * (total - warmup)])

    def rates_at(steps: Floats, ratios: Floats) -> Floats:
        knot_rates = highest_peak * np.cumprod(ratios)
        return np.asarray(np.interp(steps, knot_steps, [0, *knot_rates]))

    block_middles, block_widths = _blocks(total, warmup)
    last_block = np.array([len(block_widths) - 1])

    def objective(ratios: Floats) -> float:
        final_loss = law.losses(rates_at(block_middles, ratios), last_block, block_widths)[0]
        return _OBJECTIVE_SCALE * float(np.log(final_loss))

    # The search starts from a linear decay to about 1% of the highest peak.
    linear_decay = 1.01 - _KNOTS
    initial_ratios = np.concatenate([[1], linear_decay[1:] / linear_decay[:-1]])
    peak_bounds = [(lowest_peak / highest_peak, 1)]
    knot_bounds = [(0.0, 1)] * (len(_KNOTS) - 1)
    solution = minimize(
        objective,
        initial_ratios,
        bounds=peak_bounds + knot_bounds,
        method="L-BFGS-B",
        options={"maxiter": 100},
    )
    return rates_at(np.arange(total, dtype=float), solution.x)


def nearest_option(rates: Floats, warmup: int) -> dict[str, object]:
    """Return the overrides of the shipped scheduler that lies nearest to `rates`.

    They are compared after the warmup and at the same peak, by their mean absolute difference.
    """
    progress = np.linspace(0, 1, _COMPARED_POINTS, endpoint=False)
    steps = (warmup + progress * (len(rates) - warmup)).astype(int)
    target = rates[steps] / rates.max()

    def distance(option: tuple[dict[str, object], Floats]) -> float:
        _, option_rates = option
        return float(abs(option_rates - target).mean())

    options = _shipped_options(progress, share_after_warmup=1 - warmup / len(rates))
    overrides, _ = min(options, key=distance)
    return overrides


def _blocks(total: int, warmup: int) -> tuple[Floats, Floats]:
    """Cut a run into blocks of updates, and return each block's middle step and its width.

    The search gives each block one rate, so its cost does not grow with the run. The blocks are
    short at the end, where each update tells on the final loss.
    """
    edges_near_end = total + 1 - np.geomspace(1, total, _BLOCK_EDGES)
    even_edges = np.linspace(0, total, _BLOCK_EDGES)
    edges = np.unique(np.rint(np.concatenate([edges_near_end, even_edges, [warmup]])))
    middles = (edges[1:] + edges[:-1] - 1) / 2
    return middles, np.diff(edges)


def _shipped_options(
    progress: Floats, share_after_warmup: float
) -> Iterator[tuple[dict[str, object], Floats]]:
    """Yield each option's overrides, with its rates over its peak at `progress` past the warmup."""
    cooldowns = range(_COOLDOWN_STEP_PERCENT, int(100 * share_after_warmup), _COOLDOWN_STEP_PERCENT)
    overrides: dict[str, object]
    for (name, shape), final_ratio in product(SHAPES.items(), _FINAL_RATIOS):
        if name != "sqrt":  # which is a shape of cooldown, but not a scheduler
            overrides = {"scheduler": name, "scheduler.final_ratio": final_ratio}
            yield overrides, _decay(shape, progress, final_ratio)
        for percent in cooldowns:
            overrides = {
                "scheduler": "wsd",
                "scheduler.shape": name,
                "scheduler.cooldown_steps": f"{percent}%",
                "scheduler.final_ratio": final_ratio,
            }
            cooldowns_left = (1 - progress) * share_after_warmup * 100 / percent
            cooldown_progress = np.maximum(1 - cooldowns_left, 0)
            yield overrides, _decay(shape, cooldown_progress, final_ratio)


def _decay(shape: Callable[[float], float], progress: Floats, final_ratio: float) -> Floats:
    return np.asarray(final_ratio + (1 - final_ratio) * np.vectorize(shape)(progress))
