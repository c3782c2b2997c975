"""Replay `tune`'s rules on the final losses that Li et al. published (arXiv 2503.04715).

The file has the columns `parameters`, `tokens`, `batch_size`, `lr` and `loss`. A curve is the runs
that differ only in their rate.
"""

from __future__ import annotations

import csv
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from harness.tuning.proxy import carry
from harness.tuning.search import Search
from harness.tuning.settings import Score, Setting, Trial

_SMALLEST_TARGET = 530_000_000
_FEWEST_RATES = 8
_LENGTH = 1600
"""The file has no shorter trials of a run, so the search's lengths only decide how many it has."""

Curve = dict[float, float]


class Work(NamedTuple):
    """What the runs of a curve have in common."""

    parameters: int
    tokens: int
    batch_size: int


def report(path: Path) -> None:
    """Print how far the search's peak, and the proxy's, are from each curve's best loss."""
    curves = _read(path)
    gaps = []
    for curve in curves.values():
        if len(curve) >= _FEWEST_RATES:
            best = min(curve, key=curve.__getitem__)
            gaps += [_gap(curve, _search(curve, best * factor)) for factor in (1 / 30, 1, 30)]
    print(f"The search, from the best rate and 30 times off it: {_summary(gaps)}")

    smallest = min(curves)
    carried = []
    reused = []
    for work, curve in curves.items():
        proxy = curves.get(smallest._replace(batch_size=work.batch_size))
        if proxy and work.parameters >= _SMALLEST_TARGET:
            peak = _search(proxy, 0.003)
            carried.append(_gap(curve, carry(peak, smallest.parameters, work.parameters)))
            reused.append(_gap(curve, peak))
    print(f"The smallest runs' peak, carried to 537M and over: {_summary(carried)}")
    print(f"The same peak, not carried: {_summary(reused)}")


def _read(path: Path) -> dict[Work, Curve]:
    curves: dict[Work, Curve] = defaultdict(dict)
    with path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            work = Work(int(row["parameters"]), int(row["tokens"]), int(row["batch_size"]))
            curves[work][float(row["lr"])] = float(row["loss"])
    return curves


def _search(curve: Curve, start: float) -> float:
    def train(trials: Sequence[Trial]) -> list[Score]:
        losses = [_loss(curve, trial.setting.peak) for trial in trials]
        return [Score(loss, loss, loss, first_loss=math.inf) for loss in losses]

    # Each trial here is a whole run, so its peak needs no correction for the length.
    return Search(Setting(start, None, None), _LENGTH, _LENGTH, train).run().rungs[-1].peak


def _loss(curve: Curve, peak: float) -> float:
    """Interpolate in the rate's logarithm. Beyond the curve, each doubling adds 1% to the loss."""
    rates = sorted(curve)
    inside = float(np.interp(math.log(peak), np.log(rates), [curve[rate] for rate in rates]))
    doublings_outside = max(0, math.log2(rates[0] / peak), math.log2(peak / rates[-1]))
    return inside * (1 + 0.01 * doublings_outside)


def _gap(curve: Curve, peak: float) -> float:
    return _loss(curve, peak) / min(curve.values()) - 1


def _summary(gaps: list[float]) -> str:
    near = fmean(gap <= 0.001 for gap in gaps)
    return (
        f"{fmean(gaps):.2%} above the best on average, and {max(gaps):.2%} at most. "
        f"{near:.0%} of {len(gaps)} cases are within 0.1%"
    )
