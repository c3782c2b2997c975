"""Schedule refinement: Defazio, Cutkosky, Mehta and Mishchenko, arXiv 2310.07831."""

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

_FEWEST_UPDATES = 10
WINDOW = 0.1
LATEST_PEAK = 0.75
"""A peak later than this share of the run means that the norms collapsed."""


@dataclass(frozen=True)
class Refined:
    rates: list[float]
    """With a maximum of 1."""
    fell_back: bool


def refine_run(pilot: RunFolder, out: Path) -> list[float]:
    """Write the rates that a pilot's gradient norms suggest, scaled to its peak."""
    optimizer, result = pilot.config()["optimizer"], pilot.result()
    if result.status != "finished":
        raise InputError(pilot.path, f"is {result.status}, and a pilot must have finished")
    adam_like = "beta1" in optimizer or "betas" in optimizer
    column, power = ("grad_norm_l1", 1) if adam_like else ("grad_norm", 2)
    if STEPS.missing(pilot.path, range(result.step)):
        raise InputError(pilot.path / STEPS.name, "lacks the rows of some updates")
    rows = [(row.get("lr", 0), row.get(column)) for row in STEPS.rows(pilot.path)]
    norms = [norm for _, norm in rows if norm is not None]
    if len(norms) < len(rows):
        raise InputError(
            pilot.path, "has no gradient norms: run it with trainer.log_grad_norm=true"
        )
    if len(norms) < _FEWEST_UPDATES:
        raise InputError(
            pilot.path, f"has {len(norms)} updates, and a pilot needs {_FEWEST_UPDATES}"
        )
    largest = max(filter(math.isfinite, norms), default=1.0)  # fp16 overflows are logged as such
    refined = refine([norm if math.isfinite(norm) else largest for norm in norms], power)
    if refined.fell_back:
        log.warning(
            "the norms collapse late, which would put the peak at the end. Using linear decay"
        )
    peak = max(rate for rate, _ in rows)
    rates = [peak * rate for rate in refined.rates]
    write_rates(out, rates)
    return rates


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
