"""Draw curves.png: a run's learning rate, its losses and its monitored metric."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.store.plot import COLOURS, Series, binned, log_scale, mark_skips, styled
from harness.store.tables import EVALS, STEPS
from harness.system.files import as_write_error

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS_PER_CURVE = 600
"""A longer run's updates are averaged down to about this many points."""

_PANEL_WIDTH_INCHES = 3.7
_PANEL_HEIGHT_INCHES = 3
_QUICK_PNG = {"compress_level": 2}


def draw_curves(folder: Path, steps: int, metric: str) -> None:
    """Write curves.png in a run's folder, from its logs of `steps` updates.

    The rate and the loss have a panel each. One more shows `metric`, or else another of the
    evaluations' metrics, and a last one shows the batch size if that was logged.
    """
    updates = binned(STEPS.rows(folder), max(1, steps // _POINTS_PER_CURVE))
    evaluations = binned(EVALS.rows(folder), 1)
    shown_metric = _choose_metric(evaluations, metric)
    has_batch_size = "batch_size" in updates
    losses = []
    for name in ["loss", *_further_losses(updates)]:
        losses += updates[name][1]
    is_logarithmic = min(losses, default=0) > 0
    skipped_steps = []
    if "skipped" in updates:
        skipped_steps = [row["step"] for row in STEPS.rows(folder) if row.get("skipped")]

    titles = ["learning rate", "loss"]
    if shown_metric is not None:
        titles.append(shown_metric)
    if has_batch_size:
        titles.append("batch_size")

    with styled():
        panels = _panels(len(titles), is_logarithmic)
        for axes in panels:
            _clear(axes)

        _draw_rates(panels[0], updates)
        _draw_losses(panels[1], updates, evaluations, skipped_steps, is_logarithmic)
        if shown_metric is not None:
            panels[2].plot(*evaluations[shown_metric], ".-", color=COLOURS[1])
        if has_batch_size:
            panels[-1].plot(*updates["batch_size"], drawstyle="steps-post")
            panels[-1].set_ylim(0, None)
        for axes, title in zip(panels, titles, strict=True):
            axes.set_title(title, y=1)
            axes.minorticks_off()

        path = folder / "curves.png"
        with as_write_error(path):
            panels[0].figure.savefig(path, pil_kwargs=_QUICK_PNG)


def _choose_metric(evaluations: Series, monitored: str) -> str | None:
    """Return the metric that gets a panel. The validation loss is in the panel of the loss."""
    metrics = [name for name in evaluations if name not in ("step", "epoch", "val_loss")]
    if monitored in metrics:
        return monitored
    return metrics[0] if metrics else None


def _further_losses(updates: Series) -> list[str]:
    """Return the columns of the further optimizers' losses. Each has a column for its rate too."""
    names = [name.removeprefix("loss_") for name in updates if name.startswith("loss_")]
    return [f"loss_{name}" for name in names if f"lr_{name}" in updates]


def _draw_rates(axes: Axes, updates: Series) -> None:
    names = [name for name in updates if name == "lr" or name.startswith(("lr_", "group_lr_"))]
    for name in names:
        axes.plot(*updates[name], label=name)
    axes.set_ylim(0, None)
    # Once the colours repeat, a legend can't tell the lines apart.
    if 1 < len(names) <= len(COLOURS):
        axes.legend(loc="best")


def _draw_losses(
    axes: Axes,
    updates: Series,
    evaluations: Series,
    skipped_steps: Iterable[float],
    is_logarithmic: bool,
) -> None:
    axes.plot(*updates["loss"], label="training", linewidth=0.8)
    if "val_loss" in evaluations:
        axes.plot(*evaluations["val_loss"], ".-", label="validation")
    for name in _further_losses(updates):
        axes.plot(*updates[name], label=name, linewidth=0.8)
    mark_skips(axes, skipped_steps, COLOURS[3], "skipped")
    if is_logarithmic:
        log_scale(axes, "y")
    # A lone loss falls, and leaves that corner free. Those of a GAN need not.
    axes.legend(loc="best" if _further_losses(updates) else "upper right")


@cache
def _panels(count: int, is_logarithmic: bool) -> list[Any]:
    """Return a row of `count` axes in one figure, which may hold an earlier run's curves.

    Making axes and their ticks takes longer than a small job trains, so a sweep's jobs use the
    same ones. `is_logarithmic` is only part of the cache's key: `_clear` leaves an axis's scale.
    """
    from matplotlib.figure import Figure

    figure = Figure((_PANEL_WIDTH_INCHES * count, _PANEL_HEIGHT_INCHES), dpi=100)
    # Margins and labels have fixed places, since finding them draws everything twice.
    figure.set_layout_engine("none")
    margins = {"left": 0.07, "right": 0.98, "bottom": 0.16, "top": 0.9, "wspace": 0.25}
    panels = figure.subplots(1, count, gridspec_kw=margins)
    for axes in panels:
        axes.set_xlabel("update")
        axes.xaxis.set_label_coords(0.5, -0.115)
        axes.yaxis.set_label_coords(0, 0)
        axes.locator_params(nbins=4)
        axes.locator_params("x", integer=True)
    return list(panels)


def _clear(axes: Axes) -> None:
    """Remove an earlier run's curves, legend and limits. `axes.clear()` would remake the ticks."""
    for line in list(axes.lines):
        line.remove()
    legend = axes.get_legend()
    if legend is not None:
        legend.remove()
    axes.relim()
    axes.set_prop_cycle(None)
    axes.autoscale()
