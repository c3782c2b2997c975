"""Choose the points of the loss curves that the law is fitted to, and fit it.

With e_i the law's relative error at point i, and s the curves' noise, the fit minimises

    min(1, 30 / n) * sum_i huber(e_i / s)  +  sum_j ((shape_j - typical_j) / spread_j)^2

over n points, where huber(z) is z^2 for |z| below 1, and 2|z| - 1 beyond. The second sum is a weak
prior: short or noisy curves fit many shapes alike, which part ways further on.

It is a bounded search over the five parameters of the shape. For each shape that it tries, the
three weights are solved directly, by non-negative least squares.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np
from scipy.optimize import least_squares, nnls

from harness.advice.forecast.age_bins import AgeBins
from harness.advice.forecast.arrays import Floats
from harness.advice.forecast.curves import LossCurve
from harness.advice.forecast.law import TYPICAL_SHAPE, Law, Points, Shape
from harness.errors import InputError

log = logging.getLogger(__name__)

_SKIPPED_SHARE = 0.12
"""This first share of the longest run is not fitted: the law does not describe the first fall."""
_MIN_POINTS = 4
_MAX_POINTS = 256

_MIN_NOISE = 1e-3
"""The least value of s. Relative errors past s count by their size, and not by its square."""
_INDEPENDENT_POINTS = 30
"""A curve's errors run in streaks, so against the prior all the points count as this many."""
_REWEIGHTING_ROUNDS = 3

_LOWEST_SHAPE = Shape(alpha=0.05, p=1, log_c=0, beta=0.3, q=0.2)
_HIGHEST_SHAPE = Shape(alpha=1.5, p=3, log_c=12, beta=3, q=1.5)
_PRIOR_SPREAD = Shape(alpha=0.07, p=0.3, log_c=3, beta=1, q=0.2)
"""The prior's standard deviations, about `TYPICAL_SHAPE`."""


def select_points(curves: Sequence[LossCurve]) -> tuple[list[LossCurve], list[Points]]:
    """Return the curves that have enough losses to be fitted, and the points to fit of each.

    Any other curve is left out with a warning. If that leaves none, they are refused.
    """
    if not curves:
        raise InputError("", "no curve can be fitted: none trained without diverging")
    first_step = _SKIPPED_SHARE * max(len(curve.rates) for curve in curves)
    usable = []
    points = []
    too_sparse = []
    for curve in curves:
        # A warmup is skipped too, but a very long one only in part.
        warmup_end = min(curve.warmup, 3 * first_step) - 1
        is_late = curve.steps >= max(first_step, warmup_end)
        if is_late.sum() < _MIN_POINTS:
            too_sparse.append(curve)
        else:
            usable.append(curve)
            points.append(_thin(Points(curve.rates, curve.steps[is_late], curve.losses[is_late])))

    problem = (
        f"fewer than {_MIN_POINTS} losses past the first {_SKIPPED_SHARE:.0%} of the longest run. "
        "Evaluate more often, about 25 times in a run, or name another loss with --metric"
    )
    if not usable:
        raise InputError("", f"no curve can be fitted: each has {problem}")
    for curve in too_sparse:
        log.warning("%s is left out: it has %s", curve.name, problem)
    return usable, points


def fit_law(runs: Sequence[Points], initial_shape: Shape = TYPICAL_SHAPE) -> Law:
    """Return the law that fits the runs' points best, in the sense of the module's objective."""
    objective = _Objective(runs)
    solution = least_squares(
        objective.residuals,
        initial_shape,
        bounds=(_LOWEST_SHAPE, _HIGHEST_SHAPE),
        x_scale=_PRIOR_SPREAD,
        ftol=1e-4,
        xtol=1e-4,
        max_nfev=60,
    )
    law, _ = objective.solve_weights(solution.x)
    return law


class _Objective:
    """The module's objective for some runs, as a function of the shape alone."""

    def __init__(self, runs: Sequence[Points]) -> None:
        self._peak = max(float(run.rates.max()) for run in runs)
        self._length = max(len(run.rates) for run in runs)
        self._bins = AgeBins([(run.rates / self._peak, run.steps) for run in runs])
        self._losses = np.concatenate([run.losses for run in runs])
        self._noise = max(_MIN_NOISE, _relative_noise(runs))

    def residuals(self, shape_values: Floats) -> Floats:
        """Return the numbers whose squares add up to the objective."""
        _, errors = self.solve_weights(shape_values)
        z = errors / self._noise
        huber = np.where(abs(z) < 1, abs(z) ** 2, 2 * abs(z) - 1)
        point_residuals = np.sign(z) * np.sqrt(huber)
        point_weight = min(1, _INDEPENDENT_POINTS / len(errors)) ** 0.5
        prior_residuals = (shape_values - TYPICAL_SHAPE) / _PRIOR_SPREAD
        return np.concatenate([point_weight * point_residuals, prior_residuals])

    def solve_weights(self, shape_values: Floats) -> tuple[Law, Floats]:
        """Return the best law of this shape, and its relative error at each point."""
        shape = Shape._make(map(float, shape_values))
        # With the terms divided by the measured losses, a perfect fit gives 1 at every point.
        terms = Law(self._peak, self._length, shape).terms(self._bins) / self._losses[:, None]
        # The terms differ by orders of magnitude, so the solver sees each scaled to at most 1.
        term_scales = terms.max(axis=0) + 1e-300
        # Least squares, reweighted to discount the points that it missed, approaches Huber's loss.
        point_weights = np.ones(len(self._losses))
        for _ in range(_REWEIGHTING_ROUNDS):
            scaled_weights, _ = nnls(terms / term_scales * point_weights[:, None], point_weights)
            weights = scaled_weights / term_scales
            errors = terms @ weights - 1
            point_weights = np.sqrt(self._noise / np.maximum(abs(errors), self._noise))
        return Law(self._peak, self._length, shape, weights.tolist()), errors


def _relative_noise(runs: Sequence[Points]) -> float:
    """Estimate the noise as the typical second difference of the log loss, which has no trend."""
    second_differences = []
    for run in runs:
        later_losses = run.losses[len(run.losses) // 4 :]  # early on, the curve itself bends
        second_differences.append(np.diff(np.log(later_losses), 2))
    return float(np.median(abs(np.concatenate(second_differences))))


def _thin(points: Points) -> Points:
    """Average neighbouring points of a dense log, so that at most `_MAX_POINTS` are left."""
    if len(points.steps) <= _MAX_POINTS:
        return points
    steps = [chunk.mean() for chunk in np.array_split(points.steps, _MAX_POINTS)]
    losses = [chunk.mean() for chunk in np.array_split(points.losses, _MAX_POINTS)]
    return Points(points.rates, np.rint(steps).astype(np.int64), np.array(losses))
