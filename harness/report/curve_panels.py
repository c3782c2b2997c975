"""Draw the learning rate and the training loss of a few rows, against the update."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from harness.report.entries import Entry
from harness.report.labels import shorten
from harness.report.rows import Row
from harness.store.plot import COLOURS, Series, binned, log_scale, mark_skips
from harness.store.tables import STEPS

_MAX_SEEDS = 5  # whose losses are averaged
# About how many points a curve has. Losses get few, because averaging into bins smooths them.
_RATE_POINTS = 1000
_LOSS_POINTS = 60
_TRUNK_LOSS_POINTS = 40


def draw_curves(rate_axes: Any, loss_axes: Any, rows: Sequence[Row]) -> None:
    """Draw each row in a colour of its own. The trunk that branches grew from is grey."""
    _draw_trunks(rate_axes, loss_axes, rows)
    drawn_losses = []
    for row, colour in zip(rows, COLOURS, strict=False):
        drawn_losses += _draw_row(rate_axes, loss_axes, row, colour)
    rate_axes.set(title="learning rate", xlabel="update", ylim=(0, None))
    loss_axes.set(title="training loss (smoothed, mean of seeds)", xlabel="update")
    if rows and not any(loss <= 0 for loss in drawn_losses):
        log_scale(loss_axes, "y")


def _draw_trunks(rate_axes: Any, loss_axes: Any, rows: Sequence[Row]) -> None:
    """Draw the updates before each branch point once. A branch's log begins with its trunk's."""
    by_checkpoint = {row.entries[0].parent_checkpoint: row.entries[0] for row in rows}
    branches = [entry for entry in by_checkpoint.values() if entry.branch_step]
    for index, entry in enumerate(branches):
        label = "trunk" if index == 0 else None
        steps, rates = _read_binned(entry, 0, entry.branch_step, _RATE_POINTS)["lr"]
        rate_axes.plot(steps, rates, label=label, color="0.55", zorder=1)
        steps, losses = _read_trunk_losses(entry, entry.branch_step)
        loss_axes.plot(steps, losses, color="0.55", zorder=1)


def _draw_row(rate_axes: Any, loss_axes: Any, row: Row, colour: str) -> list[float]:
    """Draw a row's curves from its branch point on. Returns the losses that were drawn."""
    first = row.entries[0]
    start = first.branch_step
    end = first.result.step

    # A branch's curves begin at the trunk's last point, so that the lines join.
    columns = _read_binned(first, max(0, start - 1), end, _RATE_POINTS)
    rate_steps, rates = columns["lr"]
    label = textwrap.fill(shorten(row.label(), 160), 60)
    rate_axes.plot(rate_steps, rates, color=colour, label=label)

    trunk_steps, trunk_losses = _read_trunk_losses(first, start)
    steps, mean_losses = _read_mean_losses(row, start, end)
    losses = trunk_losses[-1:] + mean_losses
    loss_axes.plot(trunk_steps[-1:] + steps, losses, color=colour)

    if "skipped" in columns:
        skipped = [update["step"] for update in STEPS.rows(first.path) if update.get("skipped")]
        mark_skips(loss_axes, skipped, colour)
    return losses


def _read_trunk_losses(entry: Entry, branch_step: int) -> tuple[list[float], list[float]]:
    return _read_binned(entry, 0, branch_step, _TRUNK_LOSS_POINTS)["loss"]


def _read_mean_losses(row: Row, start: int, end: int) -> tuple[list[float], list[float]]:
    """Return the steps and the smoothed loss, averaged over the seeds that stopped at `end`."""
    seeds = [entry for entry in row.entries if entry.result.step == end]
    points = _LOSS_POINTS * (end - start) // end or 1  # a branch gets its share of the points
    curves = [_read_binned(entry, start, end, points)["loss"] for entry in seeds[:_MAX_SEEDS]]
    losses_by_seed = [losses for _, losses in curves]
    means = [fmean(losses) for losses in zip(*losses_by_seed, strict=False)]
    steps, _ = curves[0]
    return steps[: len(means)], means


def _read_binned(entry: Entry, start: int, end: int, points: int) -> Series:
    """Return each column of a run's steps.csv from `start` to `end`, in about `points` bins."""
    updates = STEPS.rows(entry.path, end) if end else ()
    in_range = (update for update in updates if update["step"] >= start)
    return binned(in_range, max(1, (end - start) // points))
