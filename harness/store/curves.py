"""curves.png: a run's rate, its losses and its monitored metric."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import Any

from harness.store.plot import COLOURS, binned, log_scale, mark_skips, styled
from harness.store.tables import EVALS, STEPS
from harness.system.files import as_write_error


def draw_curves(folder: Path, steps: int, metric: str) -> None:
    updates = binned(STEPS.rows(folder), max(1, steps // 600))
    evals = binned(EVALS.rows(folder), 1)
    others = [name for name in evals if name not in ("step", "epoch", "val_loss")]
    third = [metric] if metric in others else others[:1]
    batch = ["batch_size"] * ("batch_size" in updates)
    skips = (row["step"] for row in STEPS.rows(folder) if row.get("skipped"))
    is_log = min(updates["loss"][1], default=0) > 0
    with styled():
        rate, loss, *rest = map(_emptied, _panels(2 + len(third + batch), is_log))
        rates = [name for name in updates if name == "lr" or name.startswith(("lr_", "group_lr_"))]
        for name in rates:
            rate.plot(*updates[name], label=name)
        rate.set_ylim(0, None)
        if 1 < len(rates) <= len(COLOURS):
            rate.legend(loc="upper right")
        loss.plot(*updates["loss"], label="training", linewidth=0.8)
        loss.plot(*evals["val_loss"], ".-", label="validation")
        mark_skips(loss, skips if "skipped" in updates else (), COLOURS[3], "skipped")
        if is_log:
            log_scale(loss, "y")
        loss.legend(loc="upper right")
        for axes, name in zip(rest, third + batch, strict=True):
            if name in third:
                axes.plot(*evals[name], ".-", color=COLOURS[1])
            else:
                axes.plot(*updates[name], drawstyle="steps-post")
                axes.set_ylim(0, None)
        for axes, title in zip(
            (rate, loss, *rest), ("learning rate", "loss", *third, *batch), strict=True
        ):
            axes.set_title(title, y=1)
            axes.minorticks_off()
        with as_write_error(path := folder / "curves.png"):
            rate.figure.savefig(path, pil_kwargs={"compress_level": 2})


@cache
def _panels(count: int, is_log: bool) -> list[Any]:
    """Making axes and their ticks takes longer than a small job trains, so a sweep's jobs use the
    same ones. Margins and labels have fixed places, since finding them draws everything twice."""
    from matplotlib.figure import Figure

    margins = {"left": 0.07, "right": 0.98, "bottom": 0.16, "top": 0.9, "wspace": 0.25}
    figure = Figure((3.7 * count, 3), 100)
    figure.set_layout_engine("none")
    panels = figure.subplots(1, count, gridspec_kw=margins)
    for axes in panels:
        axes.set_xlabel("update")
        axes.xaxis.set_label_coords(0.5, -0.115)
        axes.yaxis.set_label_coords(0, 0)
        axes.locator_params(nbins=4)
    return list(panels)


def _emptied(axes: Any) -> Any:
    for artist in [*axes.lines, *filter(None, [axes.get_legend()])]:
        artist.remove()
    axes.relim()
    axes.set_prop_cycle(None)
    axes.autoscale()
    return axes
