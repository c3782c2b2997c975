"""A setting's score at a rung of halving is read here, from the logs of its first seed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from harness.config.plan import Plan
from harness.monitor import Monitor
from harness.store.folder import RunFolder
from harness.store.tables import EVALS, ROUNDS, STEPS, Row
from harness.sweeps.halving import Rung, block_means

# These scores count examples, so a few lucky ones move them, and early in a run they tie.
_COUNTED_SCORES = ("accuracy", "_f1", "_auroc", "_precision", "_recall")


class Score(NamedTuple):
    """What a setting is ranked by: `values`, of which lower is better, and their description."""

    values: tuple[float, ...]
    description: str
    samples: tuple[float, ...] = ()
    """The parts that the first value is the mean of, if it is a mean of training losses."""


def training_score(run: RunFolder, step: int, window: int) -> Score | None:
    """Return the mean loss of the `window` updates before `step`, if all of them are logged."""
    first_step = step - window
    rows = [row for row in STEPS.rows(run.path, step) if row["step"] >= first_step]
    losses = [row["loss"] for row in rows if not row.get("skipped")]
    if len(rows) < step - max(0, first_step) or not losses:
        return None
    mean = fmean(losses)
    return Score((mean,), f"training loss, {mean:.4g},", block_means(losses))


def ranked_score(run: RunFolder, plan: Plan, rung: Rung) -> Score | None:
    """Return the score that the sweep would rank the run by, if the run ended at this rung.

    A counted score, such as accuracy, comes second to the loss on the same set.
    """
    at_rung = evaluation_at(run, rung)
    if at_rung is None:
        return None
    evaluations = [*_scheduled_evaluations(run, plan, rung), at_rung]
    monitored = _monitor_of(run)
    if not any(monitored.metric in row for row in evaluations if row["step"] == at_rung["step"]):
        return None  # a hook adds this metric, and hooks hear only of scheduled evaluations
    monitors = [monitored]
    loss = Monitor(validation_loss(plan), "min")
    if monitored.metric.endswith(_COUNTED_SCORES) and loss.metric in at_rung:
        monitors.insert(0, loss)

    by_best = ranks_by_best(plan)
    values = []
    descriptions = []
    for monitor in monitors:
        history = [row[monitor.metric] for row in evaluations if monitor.metric in row]
        value = _best_of(history, monitor) if by_best else history[-1]
        values.append(_lower_is_better(value, monitor))
        name = f"best {monitor.metric}" if by_best else monitor.metric
        descriptions.append(f"{name}, {value:.4g},")
    return Score(tuple(values), " with ".join(descriptions))


def loss_first_score(run: RunFolder, plan: Plan, rung: Rung) -> Score | None:
    """Return the validation loss at a rung or, at the last one, the monitored metric."""
    metrics = evaluation_at(run, rung)
    if metrics is None:
        return None
    monitored = _monitor_of(run)
    if rung.is_last and monitored.metric not in metrics:
        return None  # a hook adds this metric, and hooks hear of no evaluation at a rung
    loss = Monitor(validation_loss(plan), "min")
    preferred = [monitored, loss] if rung.is_last else [loss, monitored]
    monitors = [monitor for monitor in preferred if monitor.metric in metrics]
    if not monitors:
        return None
    values = tuple(_lower_is_better(metrics[monitor.metric], monitor) for monitor in monitors)
    deciding_metric = monitors[0].metric
    return Score(values, f"{deciding_metric}, {metrics[deciding_metric]:.4g},")


def best_so_far(run: RunFolder, plan: Plan, rung: Rung) -> float:
    """Return the score that the run is sure of under `sweep.rank_by=best`. Lower is better."""
    monitor = _monitor_of(run)
    values = [math.inf]
    for row in _scheduled_evaluations(run, plan, rung):
        values.append(_lower_is_better(row.get(monitor.metric, math.nan), monitor))
    return min(values)


def evaluation_at(run: RunFolder, rung: Rung) -> Row | None:
    """Return the evaluation at a rung. At the last, that of a run that stopped early will do."""
    evaluations = [*EVALS.rows(run.path), *ROUNDS.rows(run.path)]
    rows = [row for row in evaluations if row["step"] == rung.step]
    if not rows and rung.is_last and run.result().status == "finished":
        rows = list(EVALS.rows(run.path))
    return rows[-1] if rows else None


def ranks_by_best(plan: Plan) -> bool:
    """Return whether the sweep ranks a job by its best evaluation, and not by its last."""
    return str(plan.config["sweep"].get("rank_by")).lower() == "best"


def validation_loss(plan: Plan) -> str:
    """Return the name of the loss on the validation set that is monitored, such as `val_loss`."""
    monitor = plan.trainer.monitor or ""
    prefixes = [f"val_{name}_" for name in plan.config["data"].get("extra_val") or ()]
    return max(filter(monitor.startswith, prefixes), key=len, default="val_") + "loss"


def _scheduled_evaluations(run: RunFolder, plan: Plan, rung: Rung) -> list[Row]:
    """Return the rows of evals.csv up to a rung, without those that a branch has inherited."""
    return [row for row in EVALS.rows(run.path) if plan.branch_step < row["step"] <= rung.step]


def _monitor_of(run: RunFolder) -> Monitor:
    return Monitor.parse("", run.result().monitor or "val_loss")


def _best_of(values: Sequence[float], monitor: Monitor) -> float:
    return min(values, key=lambda value: _lower_is_better(value, monitor))


def _lower_is_better(value: float, monitor: Monitor) -> float:
    if math.isnan(value):
        return math.inf
    return value if monitor.mode == "min" else -value
