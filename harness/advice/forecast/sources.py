"""Turn a forecast's sources into loss curves: run folders, sweep folders and logs' tables."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from harness.advice.forecast.arrays import Floats
from harness.advice.forecast.curves import MAX_UPDATES, LossCurve
from harness.advice.forecast.log_tables import LogTable, names_a_loss, read_log
from harness.errors import InputError, suggest
from harness.report.entries import Entry, read_entries
from harness.store.tables import EVALS, STEPS

log = logging.getLogger(__name__)

_JOB_HASH = re.compile(r"-[0-9a-f]{10}$")  # which ends the name of a sweep's job folder
_LATEST_FIRST_RATE = 0.2  # a log must give a rate within this share of the run


def read_sources(sources: Iterable[str | Path], metric: str | None = None) -> list[LossCurve]:
    """Return a curve for each run in `sources`. A source that is named twice counts once.

    `metric` names a loss. The default is `val_loss`, or whichever column of a log is one.
    """
    if metric is not None and not names_a_loss(metric):
        raise InputError(
            "--metric",
            f"{metric} is not a loss, and the law holds only for losses such as cross-entropy",
        )
    curves: list[LossCurve] = []
    for source in dict.fromkeys(map(str, sources)):
        path = Path(source).expanduser()
        if not path.is_dir():
            curves += [_curve_from_table(table) for table in read_log(source, metric)]
            continue
        # A run may be named by itself and again as part of its sweep.
        already_read = {curve.entry.path for curve in curves if curve.entry}
        for entry in read_entries([path.absolute()]):
            if entry.path in already_read:
                continue
            curve = _curve_from_run(entry, metric or "val_loss")
            if curve is not None:
                curves.append(curve)
    return curves


def _curve_from_run(entry: Entry, metric: str) -> LossCurve | None:
    """Read a run folder's curve. Returns None, with a warning, if the run has not been trained."""
    rates, steps_per_epoch = _read_run_rates(entry)
    evaluations = list(EVALS.rows(entry.path, len(rates)))
    if evaluations and metric not in evaluations[-1]:
        logged_metrics = evaluations[-1].keys() - {"step", "epoch"}
        raise InputError(
            "--metric", f"{entry.path} has no {metric}. {suggest(metric, logged_metrics)}"
        )
    if not rates:
        log.warning("%s is left out: it has not been trained", entry.path.name)
        return None

    evaluations = [row for row in evaluations if metric in row]
    updates_done = np.array([row["step"] for row in evaluations]).astype(np.int64)
    return LossCurve(
        name=_JOB_HASH.sub("", entry.path.name),
        rates=np.array(rates),
        steps=updates_done - 1,  # evals.csv counts the updates done, and a curve numbers the last
        losses=np.array([row[metric] for row in evaluations], dtype=float),
        metric=metric,
        entry=entry,
        steps_per_epoch=steps_per_epoch,
    )


def _read_run_rates(entry: Entry) -> tuple[list[float], int | None]:
    """Return every update's rate, and the update at which the second epoch began, if it did."""
    rates: list[float] = []
    steps_per_epoch = None
    for row in STEPS.rows(entry.path):
        if row["step"] != len(rates) or "lr" not in row:
            raise InputError(entry.path / STEPS.name, "lacks the rows of some updates")
        rates.append(row["lr"])
        if steps_per_epoch is None and row.get("epoch"):
            steps_per_epoch = int(row["step"])
    return rates, steps_per_epoch


def _curve_from_table(table: LogTable) -> LossCurve:
    steps = np.array(table.losses.at)
    if steps[-1] >= MAX_UPDATES or (steps % 1).any():
        raise InputError(table.origin, f"its steps must count updates, and at most {MAX_UPDATES:,}")
    return LossCurve(
        name=table.name,
        rates=_interpolate_rates(table, length=int(steps[-1]) + 1),
        steps=steps.astype(np.int64),
        losses=np.array(table.losses.values),
        metric=table.metric,
    )


def _interpolate_rates(table: LogTable, length: int) -> Floats:
    """Return a rate for each of `length` updates, on straight lines between the logged ones."""
    steps = list(table.rates.at)
    rates = list(table.rates.values)

    # The last rate is held to the end. That is only safe for one logging interval, or if the rate
    # had stopped changing.
    longest_gap = max(np.diff([0, *steps]))
    ends_early = steps[-1] + longest_gap < length - 1
    is_still_changing = len(rates) > 1 and rates[-1] != rates[-2]
    if ends_early and is_still_changing:
        raise InputError(
            table.origin,
            f"its rates end at step {steps[-1]:,g}, and its losses go on to {length - 1:,}",
        )
    if steps[0] > _LATEST_FIRST_RATE * length or max(rates) == 0:
        raise InputError(
            table.origin,
            f"has no rates before step {steps[0]:,g}, and the law needs the whole schedule",
        )

    begins_in_warmup = steps[0] > 0 and len(rates) > 1 and rates[1] > rates[0]
    if begins_in_warmup:  # which is taken to have started from 0
        steps.insert(0, 0)
        rates.insert(0, 0)
    return np.asarray(np.interp(np.arange(length), steps, rates))
