"""A preview works out the rates that a config would train with, and writes or draws them."""

from __future__ import annotations

import csv
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from omegaconf import DictConfig

from harness.clock import Clock, NeedsData
from harness.config.app import App, Job
from harness.config.outline import Outline
from harness.config.overrides import varying_overrides
from harness.data.source import batch_ramp
from harness.errors import InputError, check_int, prefix_keys
from harness.store.plot import picture
from harness.system.files import atomic_write
from harness.system.sheets import as_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_CURVES = 64
MAX_CSV_ROWS = 10**7
_PLOT_POINTS = 2000

Columns = dict[str, list[float]]


def jobs_to_overlay(app: App, composed: DictConfig) -> dict[str, Job]:
    """Return the jobs of a sweep, whatever their seed, by the overrides that set each apart."""
    points = []
    for point in app.grid(composed):
        points.append(tuple(override for override in point if not override.startswith("seed=")))
    points = list(dict.fromkeys(points))
    if len(points) > MAX_CURVES:
        raise InputError("-m", f"at most {MAX_CURVES} schedules can be overlaid, not {len(points)}")
    labels = [" ".join(overrides) for overrides in varying_overrides(points)]
    return dict(zip(labels, app.jobs(composed, points), strict=True))


def outline_job(job: Job, steps_per_epoch: int | None = None) -> Outline:
    """Return a job's rates. Its data is looked at only if some length depends on the data's size.

    `steps_per_epoch` stands in for that size.
    """
    units = _units_without_data(job, steps_per_epoch)
    try:
        return Outline(job.plan(units))
    except NeedsData:
        pass
    try:
        data_units = job.plan().units
    except InputError as error:
        raise InputError(error.key, f"{error.cause}. Or give --steps-per-epoch") from error
    if steps_per_epoch:
        data_units = replace(units, tokens_per_example=data_units.tokens_per_example)
    return Outline(job.plan(data_units))


def _units_without_data(job: Job, steps_per_epoch: int | None) -> Clock:
    data = job.config["data"]
    units = Clock()
    if steps_per_epoch:
        batch_size = check_int("data.batch_size", data.get("batch_size", 1))
        units = Clock(0, steps_per_epoch, batch_size, steps_per_epoch * batch_size)
    with prefix_keys("data"):
        return replace(units, ramp=batch_ramp(data.get("batch_ramp")))


def sample_columns(outline: Outline, max_points: int) -> Columns:
    """Return `step` and each value of an outline, at about `max_points` updates.

    Each landmark and the update before it are among them, so that a sudden drop stays sudden.
    """
    surveyed = outline.survey.steps
    steps = set(surveyed[:: math.ceil(len(surveyed) / max_points)])
    for landmark, _ in outline.landmarks():
        steps.update([landmark, max(0, landmark - 1)])
    columns: Columns = {"step": []}
    for step in sorted(steps):
        columns["step"].append(step)
        for name, value in outline.values(step).items():
            columns.setdefault(name, []).append(value)
    return columns


def write_csv(outlines: Mapping[str, Outline], file: Path) -> None:
    """Write every update's values. Several outlines are stacked, with a `schedule` column."""
    if sum(outline.clock.total for outline in outlines.values()) > MAX_CSV_ROWS:
        raise InputError("--csv", f"writes at most {MAX_CSV_ROWS:,} rows")
    is_stacked = len(outlines) > 1
    header = ["step"]
    for outline in outlines.values():
        header += [name for name in outline.values(0) if name not in header]
    if is_stacked:
        header.append("schedule")
    with atomic_write(file) as out:
        writer = csv.DictWriter(out, header, lineterminator="\n")
        writer.writerow({name: as_text(name) for name in header})
        for label, outline in outlines.items():
            label_cell = {"schedule": as_text(label.lstrip("+~"))} if is_stacked else {}
            for step in range(outline.clock.total):
                writer.writerow({"step": step, **outline.values(step), **label_cell})


def draw(outlines: Mapping[str, Outline], file: Path) -> None:
    """Draw a panel for each value. A lone outline's other rates go in the panel of its rate."""
    tables = {label: sample_columns(outline, _PLOT_POINTS) for label, outline in outlines.items()}
    first_label = next(iter(outlines))
    other_rates = outlines[first_label].other_rates if len(outlines) == 1 else []
    names: list[str] = []
    for table in tables.values():
        names += [name for name in table if name not in ("step", *other_rates, *names)]

    with picture(file, 7, 1 + 2 * len(names)) as figure:
        panels = figure.subplots(len(names), 1, sharex=True, squeeze=False)[:, 0]
        for panel, name in zip(panels, names, strict=True):
            _draw_panel(panel, name, tables)
        rate_panel = panels[0]
        for name in other_rates:
            table = tables[first_label]
            rate_panel.plot(table["step"], table[name], "--", label=name)
        if other_rates:
            rate_panel.legend(loc="upper right")
        rate_panel.set_ylim(bottom=0)
        panels[-1].set_xlabel("update")
        if len(outlines) > 1:
            handles, labels = rate_panel.get_legend_handles_labels()
            figure.legend(handles, labels, loc="outside lower center", ncols=2, fontsize=8)


def _draw_panel(panel: Axes, name: str, tables: Mapping[str, Columns]) -> None:
    for label, table in tables.items():
        # A schedule that lacks this value gets an empty line, so that each keeps its colour.
        steps: Sequence[float] = table["step"] if name in table else []
        panel.plot(steps, table.get(name, []), label=label or name)
    panel.set_ylabel(name)
    if name == "batch_size":
        panel.set_ylim(bottom=0)
