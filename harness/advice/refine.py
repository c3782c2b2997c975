"""Derive a schedule from the gradient norms of a pilot run.

The method is that of Defazio, Cutkosky, Mehta and Mishchenko (arXiv 2310.07831). With G[t] the
median-filtered gradient norm of update t, the rates are in proportion to

    w[t] * (w[t+1] + w[t+2] + ...),  where w[t] = G[t]^-power.

For Adam-like optimizers G is the l1 norm and the power is 1. For the others, G is the l2 norm and
the power is 2. Constant norms give linear decay, and large early norms give a warmup.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import median_filter

from harness.errors import InputError
from harness.schedules.rates_file import write_rates
from harness.store.folder import RunFolder
from harness.store.tables import STEPS

log = logging.getLogger(__name__)

_MIN_UPDATES = 10
_FILTER_SHARE = 0.1  # the median filter's width, as a share of the run
_LATEST_PEAK = 0.75  # a peak later than this share of the run means that the norms collapsed


@dataclass(frozen=True)
class Refined:
    """A refined schedule."""

    rates: list[float]
    """The rate of each update, scaled to a maximum of 1."""
    fell_back: bool
    """Whether the norms collapsed, so that the rates are plain linear decay."""


def refine_run(pilot: RunFolder, out: Path) -> list[float]:
    """Write to `out`, and return, the rates that a pilot's norms suggest, scaled to its peak."""
    optimizer_config = pilot.config()["optimizer"]
    if "beta1" in optimizer_config or "betas" in optimizer_config:
        norm_column = "grad_norm_l1"
        power = 1
    else:
        norm_column = "grad_norm"
        power = 2
    pilot_rates, norms = _read_rates_and_norms(pilot, norm_column)

    # An fp16 overflow is logged as a norm that is not finite. It counts as the largest one.
    largest = max(filter(math.isfinite, norms), default=1.0)
    finite_norms = [norm if math.isfinite(norm) else largest for norm in norms]
    refined = refine(finite_norms, power)
    if refined.fell_back:
        log.warning(
            "the norms collapse late, which would put the peak at the end. Using linear decay"
        )
    peak = max(pilot_rates)
    rates = [peak * rate for rate in refined.rates]
    write_rates(out, rates)
    return rates


def refine(norms: Sequence[float], power: int) -> Refined:
    """Apply the module's formula to a gradient norm for each update."""
    smooth = _smooth(norms)
    if smooth.min() > 0:
        rates = _rates_from_weights((smooth.min() / smooth) ** power)
        if rates.argmax() < _LATEST_PEAK * len(rates):
            return Refined(rates.tolist(), fell_back=False)
    linear_decay = _rates_from_weights(np.ones(len(norms)))
    return Refined(linear_decay.tolist(), fell_back=True)


def _read_rates_and_norms(pilot: RunFolder, norm_column: str) -> tuple[list[float], list[float]]:
    """Return each update's rate and gradient norm. A run that can't be a pilot is refused."""
    result = pilot.result()
    if result.status != "finished":
        raise InputError(pilot.path, f"is {result.status}, and a pilot must have finished")
    if STEPS.missing(pilot.path, range(result.step)):
        raise InputError(pilot.path / STEPS.name, "lacks the rows of some updates")
    rates = []
    norms = []
    for row in STEPS.rows(pilot.path):
        rates.append(row.get("lr", 0))
        if norm_column in row:
            norms.append(row[norm_column])
    if len(norms) < len(rates):
        raise InputError(
            pilot.path, "has no gradient norms: run it with trainer.log_grad_norm=true"
        )
    if len(norms) < _MIN_UPDATES:
        raise InputError(pilot.path, f"has {len(norms)} updates, and a pilot needs {_MIN_UPDATES}")
    return rates, norms


def _smooth(norms: Sequence[float]) -> NDArray[np.float64]:
    """Return the norms after a centred median filter."""
    width = max(1, round(_FILTER_SHARE * len(norms)))
    if width % 2 == 0:
        width += 1
    # Mirroring the last norms keeps a single noisy one from deciding the end.
    padded = np.pad(np.asarray(norms, float), (0, width), "symmetric")
    # Repeating the first norm keeps its size, which gives the warmup.
    padded = np.pad(padded, (width, 0), "edge")
    return np.asarray(median_filter(padded, width)[width:-width])


def _rates_from_weights(weights: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each weight times the sum of the later ones, scaled to a maximum of 1."""
    sums_from_end = np.cumsum(weights[1:][::-1])
    later_sums = np.append(sums_from_end[::-1], 0)
    rates: NDArray[np.float64] = weights * later_sums
    return rates / float(rates.max())
