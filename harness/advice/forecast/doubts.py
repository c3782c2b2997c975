"""Find the reasons to be less sure of a forecast, in the fitted curves and in the new schedule.

Each doubt widens the forecast's band by an amount that is a rule of thumb. A grave one also marks
the forecast as not to be trusted.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from harness.advice.forecast.arrays import Floats
from harness.advice.forecast.curves import LossCurve, warmup_length
from harness.store.schema import Config

# Gaps between two runs' rates, as shares of the higher peak.
_SAME_RATE_GAP = 0.03
_OTHER_SHAPE_GAP = 0.2

_ENOUGH_SHAPES = 3
_MAX_LOSS_GAP = 0.02  # between two runs, relative, while their rates are the same
_MIN_COMMON_LOSSES = 3  # from which that gap is measured
_FEW_UPDATES = 500
_LIKE_RUN_TOLERANCE = 0.05  # runs this close in length and in peak can be compared
_POOR_FIT_ERROR = 0.01
_GRAVE_FIT_ERROR = 0.03

# How far a peak lies outside the fitted ones, in doublings or halvings.
_DOUBTFUL_OCTAVES = 0.1
_GRAVE_OCTAVES = 1.05
_NEAR_DIVERGED_PEAK = 0.95
# A schedule's length, over that of the longest fitted run.
_MIN_LENGTH_RATIO = 0.15
_DOUBTFUL_LENGTH_RATIO = 4
_GRAVE_LENGTH_RATIO = 10
_SHORT_WARMUP_RATIO = 0.25  # of the shortest fitted warmup
_DOUBTFUL_EPOCHS = 1.5
_GRAVE_EPOCHS = 4  # up to here, repeated data is about as good as fresh


class Doubt(NamedTuple):
    """A reason to be less sure of a forecast."""

    reason: str
    widening: float = 0.0
    """What it adds to each side of the band, as a share of the loss."""
    is_grave: bool = False
    """Whether the forecast can't be trusted."""


OTHER_SETTINGS_SCHEDULED = Doubt(
    "it also schedules other settings or groups, which the law does not see", widening=0.01
)


def doubts_about_fit(curves: Sequence[LossCurve], fit_error: float) -> Iterator[Doubt]:
    """Yield the doubts that hold for every forecast from these curves.

    `fit_error` is the law's mean relative error on them.
    """
    yield from _too_few_shapes(curves)
    yield from _unlike_runs(curves)
    yield from _too_short_for_decay(curves)
    yield from _unusual_training(curves)
    if fit_error > _POOR_FIT_ERROR:  # the band already grows with the error
        yield Doubt(
            f"the law fits these curves badly, with a mean error of {fit_error:.1%}",
            is_grave=fit_error > _GRAVE_FIT_ERROR,
        )


def doubts_about_schedule(
    rates: Floats, fitted: Sequence[LossCurve], diverged: Sequence[LossCurve], epochs: float
) -> Iterator[Doubt]:
    """Yield a doubt for each way in which a schedule goes beyond what the fitted curves show.

    `epochs` is the number of passes over the data, or 0 if that is not known.
    """
    peak = float(rates.max())
    yield from _peak_out_of_range(peak, fitted)
    for curve in diverged:
        if peak >= _NEAR_DIVERGED_PEAK * curve.peak:
            yield Doubt(
                f"{curve.name} diverged at a rate of {curve.peak:.3g}, and this reaches {peak:.3g}",
                widening=0.05,
                is_grave=True,
            )
    yield from _length_out_of_range(len(rates), fitted)
    shortest_warmup = min(curve.warmup for curve in fitted)
    if warmup_length(rates) < _SHORT_WARMUP_RATIO * shortest_warmup:
        yield Doubt(
            f"its warmup is far shorter than the fitted runs' {shortest_warmup:,} updates, and the "
            "law knows nothing of what a warmup prevents",
            widening=0.01,
        )
    if epochs > _DOUBTFUL_EPOCHS:
        yield Doubt(
            f"it goes over the same data {epochs:.3g} times, and the law is for data that is "
            "seen about once: it knows nothing of overfitting",
            widening=0.01 * math.log2(epochs),
            is_grave=epochs > _GRAVE_EPOCHS,
        )


def _too_few_shapes(curves: Sequence[LossCurve]) -> Iterator[Doubt]:
    # The longest come first, so that a shorter run of the same schedule is not a new shape.
    shapes: list[LossCurve] = []
    for curve in sorted(curves, key=lambda curve: -len(curve.rates)):
        if all(_rate_gaps(curve, shape).max() > _OTHER_SHAPE_GAP for shape in shapes):
            shapes.append(curve)
    if len(shapes) >= _ENOUGH_SHAPES:
        return

    advice = "Give three: a constant rate, a cosine and a sudden drop"
    if len(curves) == 1:
        yield Doubt(f"there is only one curve. {advice}", widening=0.07, is_grave=True)
    elif len(shapes) == 1:
        reason = f"the curves have only 1 different shape. {advice}"
        yield Doubt(reason, widening=0.07, is_grave=True)
    else:
        yield Doubt(f"the curves have only {len(shapes)} different shapes. {advice}", widening=0.03)


def _unlike_runs(curves: Sequence[LossCurve]) -> Iterator[Doubt]:
    """Doubt the first pair of curves whose losses differ before their rates do."""
    for first, second in combinations(curves, 2):
        gap = _loss_gap_at_same_rates(first, second)
        if gap > _MAX_LOSS_GAP:
            yield Doubt(
                f"{first.name} and {second.name} are {gap:.0%} apart while their rates are still "
                "the same, so they differ in more than the schedule",
                widening=gap,
                is_grave=True,
            )
            return


def _too_short_for_decay(curves: Sequence[LossCurve]) -> Iterator[Doubt]:
    short_curves = [curve for curve in curves if len(curve.rates) < _FEW_UPDATES]
    if any(_is_constant_and_beats_decays(curve, curves) for curve in short_curves):
        yield Doubt(
            "the constant rate ends below every decay, so the runs end while the loss still falls "
            "fast, where the law has missed by 7%. Make them longer",
            widening=0.05,
        )


def _unusual_training(curves: Sequence[LossCurve]) -> Iterator[Doubt]:
    """Yield a doubt for each thing besides the learning rate that moves these losses.

    A curve that was read from a log has no config, so only its metric's name can be checked.
    """
    configs = [curve.entry.config for curve in curves if curve.entry]
    if len({config.get("seed") for config in configs}) > 1:
        yield Doubt(
            "the runs have different seeds, whose luck the fit takes for the schedules' effect",
            widening=0.005,
        )
    if any(map(_averages_weights, configs)):
        yield Doubt(
            "the losses are those of averaged weights, which the law was not made for",
            widening=0.02,
        )
    if any(map(_changes_batch_size_or_data, configs)):
        yield Doubt(
            "the batch size or the data changes within a run, which the law can't see",
            widening=0.02,
        )
    if any(curve.split == "training" for curve in curves):
        yield Doubt(
            "this is a training loss, which is noisy, and hides overfitting", widening=0.005
        )


def _peak_out_of_range(peak: float, fitted: Sequence[LossCurve]) -> Iterator[Doubt]:
    lowest = min(curve.peak for curve in fitted)
    highest = max(curve.peak for curve in fitted)
    nearest = min(max(peak, lowest), highest)
    octaves = abs(math.log2(peak / nearest))
    if octaves <= _DOUBTFUL_OCTAVES:
        return
    fitted_range = f"{lowest:.3g}"
    if highest > 1.01 * lowest:
        fitted_range += f" to {highest:.3g}"
    risk = ", and no law foresees divergence" if peak > nearest else ""
    yield Doubt(
        f"its peak, {peak:.3g}, lies outside the fitted ones ({fitted_range}){risk}. Set "
        f"optimizer.lr={nearest:.3g}, or add a run at this peak",
        widening=0.015 * octaves**1.3,
        is_grave=octaves > _GRAVE_OCTAVES,
    )


def _length_out_of_range(length: int, fitted: Sequence[LossCurve]) -> Iterator[Doubt]:
    ratio = length / max(len(curve.rates) for curve in fitted)
    if ratio > _DOUBTFUL_LENGTH_RATIO:
        yield Doubt(
            f"it is {ratio:.3g} times as long as the longest fitted run, and the law's error "
            "grows with the length",
            widening=0.005 * math.log2(ratio / _DOUBTFUL_LENGTH_RATIO),
            is_grave=ratio > _GRAVE_LENGTH_RATIO,
        )
    elif ratio < _MIN_LENGTH_RATIO:
        yield Doubt(
            "it ends in the first part of the fitted runs, which the law does not describe",
            widening=0.05,
            is_grave=True,
        )


def _is_constant_and_beats_decays(curve: LossCurve, curves: Sequence[LossCurve]) -> bool:
    """Return whether a constant rate ends below two or more decays of its length and peak."""
    if curve.decays:
        return False
    final_losses = []
    for other in curves:
        same_length = math.isclose(other.steps[-1], curve.steps[-1], rel_tol=_LIKE_RUN_TOLERANCE)
        same_peak = math.isclose(other.peak, curve.peak, rel_tol=_LIKE_RUN_TOLERANCE)
        if other.decays and same_length and same_peak:
            final_losses.append(other.losses[-1])
    return len(final_losses) > 1 and bool(curve.losses[-1] < min(final_losses))


def _rate_gaps(first: LossCurve, second: LossCurve) -> Floats:
    """Return the gap between two runs' rates at each common update, as a share of the peak."""
    common = min(len(first.rates), len(second.rates))
    gaps = abs(first.rates[:common] - second.rates[:common])
    return np.asarray(gaps / max(first.peak, second.peak))


def _loss_gap_at_same_rates(first: LossCurve, second: LossCurve) -> float:
    """Return the typical relative gap between two runs' losses, before their rates part."""
    rates_differ = _rate_gaps(first, second) > _SAME_RATE_GAP
    parting_step = np.append(rates_differ, True).argmax()  # the end, if they never part
    end = min(parting_step, second.steps[-1])
    steps = first.steps[(first.steps >= second.steps[0]) & (first.steps < end)]
    if len(steps) < _MIN_COMMON_LOSSES:
        return 0.0
    first_log_losses = np.interp(steps, first.steps, np.log(first.losses))
    second_log_losses = np.interp(steps, second.steps, np.log(second.losses))
    gaps = first_log_losses - second_log_losses
    later_gaps = gaps[len(gaps) // 2 :]  # the first fall is too steep to interpolate
    return abs(float(np.median(later_gaps)))


def _changes_batch_size_or_data(config: Config) -> bool:
    # Only a branch has a parent. `legs` are the batch sizes and data from before it branched off.
    parent = config.get("parent") or {}
    return bool(config["data"].get("batch_ramp") or parent.get("legs") or parent.get("new_data"))


def _averages_weights(config: Config) -> bool:
    for hook in config["hooks"].values():
        if not hook:
            continue
        class_name = str(hook.get("_target_", hook.get("class")))  # `harness.fit` stores `class`
        if class_name.endswith(("WeightAverage", "ScheduleFreeWeights")):
            return True
    return False
