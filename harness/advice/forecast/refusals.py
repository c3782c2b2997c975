"""Refuse loss curves that no forecast can be made from."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from harness.advice.forecast.curves import LossCurve
from harness.errors import InputError
from harness.report.entries import Entry
from harness.store.changes import When, differences, may_change
from harness.store.schema import Config
from harness.store.settings import format_value

_MAY_DIFFER = (
    "optimizer.lr",
    "trainer.eval_every",
    "trainer.monitor",
    "trainer.micro_batch_size",
    "parent.",
    "hooks.early_stop.",
    "seed",
)
"""The prefixes of the keys that a forecast's runs may differ in, besides those in which jobs that
share a prefix of their updates may."""

# A loss has risen if its logarithm is up by more than this much, and this many times its noise.
_MIN_RISE = 0.01
_MIN_RISE_IN_NOISES = 2
_RESTART_RATIO = 1.2  # a rate that has grown by this factor explains a rise


def check_curves(curves: Sequence[LossCurve]) -> None:
    """Raise InputError unless the curves are falling losses of one model, and one has a decay."""
    entries = [curve.entry for curve in curves if curve.entry]
    for entry in entries[1:]:
        _check_same_setup(entries[0], entry)
    _check_same_split(curves)
    for curve in curves:
        _check_is_falling_loss(curve)
    if not any(curve.decays for curve in curves):
        raise InputError(
            "", "no curve's rate ever falls, so nothing shows what a decay gains. Add a cosine run"
        )


def first_setup_difference(first: Config, second: Config) -> tuple[str, str] | None:
    """Find a key in which two configs differ, other than the schedule, the length and the seed.

    Returns the key with its two values as text, such as ("model.depth", "1 and 2"), or None.
    """
    for key, (first_value, second_value) in differences(first, second).items():
        if not (may_change(key, When.SHARE) or key.startswith(_MAY_DIFFER)):
            return key, f"{format_value(first_value)} and {format_value(second_value)}"
    return None


def _check_same_setup(first: Entry, second: Entry) -> None:
    difference = first_setup_difference(first.config, second.config)
    fingerprints = {first.result.inputs.get("data"), second.result.inputs.get("data")} - {None}
    if difference is None and len(fingerprints) > 1:
        difference = ("data", "different in its content")
    if difference is not None:
        key, values = difference
        raise InputError(
            key,
            f"is {values} in {first.path.name} and {second.path.name}. Runs for a forecast may "
            "differ only in schedule and length",
        )


def _check_same_split(curves: Sequence[LossCurve]) -> None:
    curve_by_split = {curve.split: curve for curve in curves}
    if "training" in curve_by_split and "validation" in curve_by_split:
        training = curve_by_split["training"]
        validation = curve_by_split["validation"]
        raise InputError(
            training.name,
            f"its {training.metric} is a training loss, and {validation.name} has a validation "
            "loss. Leave one out, or name a loss that all have with --metric",
        )


def _check_is_falling_loss(curve: LossCurve) -> None:
    if curve.losses.min() <= 0:
        raise InputError(
            curve.name,
            f"its {curve.metric} is not above 0, so it is not a loss that the law holds for",
        )
    # A run folder's metric is known to be a loss. A log's column may be anything.
    starts_lowest = curve.losses.argmin() == 0 and curve.losses[-1] > curve.losses[0]
    if curve.entry is None and starts_lowest:
        raise InputError(
            curve.name,
            f"its {curve.metric} rises from the start: it is not a loss, or the run blew up",
        )
    rise = _unexplained_rise(curve)
    if rise:
        epochs = int(len(curve.rates) / (curve.steps_per_epoch or math.inf))
        repetition = f", after {epochs} epochs over the same data" if epochs > 1 else ""
        updates_to_lowest = curve.steps[curve.losses.argmin()] + 1
        raise InputError(
            curve.name,
            f"its {curve.metric} rises by {rise:.0%} from its lowest{repetition}. The run overfits "
            "or is unstable, and the law knows neither: a forecast from it can't be trusted. "
            f"Train the pilots again on more data, with a lower peak, or for {updates_to_lowest:,} "
            "updates at most. For a run that repeats its data, `tune` chooses a schedule by trials",
        )


def _unexplained_rise(curve: LossCurve) -> float:
    """Return the share by which the last losses lie above the lowest.

    It is 0 if noise explains the rise, or a rate that went up again does.
    """
    log_losses = np.log(curve.losses)
    window = max(1, len(log_losses) // 10)
    smooth = np.convolve(log_losses, np.ones(window) / window, "valid")
    lowest = int(smooth.argmin())
    rise = float(smooth[-1] - smooth[lowest])
    noise = float(np.median(abs(np.diff(log_losses, 2)))) / math.sqrt(window)

    final_rate = curve.rates[curve.steps[-1]]
    lowest_rate_since = curve.rates[curve.steps[lowest] :].min()
    has_restarted = final_rate > _RESTART_RATIO * lowest_rate_since
    if rise > max(_MIN_RISE, _MIN_RISE_IN_NOISES * noise) and not has_restarted:
        return math.expm1(rise)
    return 0.0
