"""Pictures of a run, and the look that every picture shares."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.errors import InputError
from harness.store.tables import EVALS, STEPS
from harness.system.files import naming

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#8C6D31"]
"""Mostly Okabe and Ito's palette, which colour-blind readers can tell apart."""

Series = dict[str, tuple[list[float], list[float]]]


@contextmanager
def picture(path: Path, width: float, height: float, **options: Any) -> Iterator[Figure]:
    """A figure that is saved when the block ends."""
    import matplotlib
    from matplotlib.figure import Figure

    style: Any = {
        "axes.prop_cycle": f"cycler(color={COLOURS})",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "grid.alpha": 0.25,
        "font.size": 9,
        "legend.frameon": False,
        "lines.linewidth": 1.4,
        "text.parse_math": False,  # a user's label with dollar signs stays text
    }
    with matplotlib.rc_context(style):
        figure = Figure((width, height), **{"dpi": 130, "layout": "constrained", **options})
        yield figure
        try:
            with naming(path):
                figure.savefig(path)
        except ValueError as error:
            raise InputError(path, str(error)) from error


def log_scale(axes: Any, axis: str) -> None:
    """A logarithmic axis with plain labels: matplotlib's own are math, which is switched off."""
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    axes.set(**{f"{axis}scale": "log"})
    low, high = sorted(getattr(axes, f"get_{axis}lim")())
    steps = (
        (1,)
        if high > 300 * low
        else (1, 2, 5)
        if high > 4 * low
        else (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
    )
    ruler = getattr(axes, f"{axis}axis")
    ruler.set_major_locator(LogLocator(subs=steps))
    ruler.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    ruler.set_minor_formatter(NullFormatter())


def binned(rows: Iterable[Mapping[str, float]], width: int) -> Series:
    """Each column against `step`, averaged over `width` rows at a time, so memory stays flat."""
    series: Series = defaultdict(lambda: ([], []))
    counts: dict[str, int] = defaultdict(int)
    for row in rows:
        for name, value in row.items():
            steps, values = series[name]
            seen = counts[name] % width
            counts[name] += 1
            if seen:
                steps[-1] += (row["step"] - steps[-1]) / (seen + 1)
                values[-1] += (value - values[-1]) / (seen + 1)
            else:
                steps.append(row["step"])
                values.append(value)
    return series


def draw_curves(folder: Path, steps: int, metric: str) -> None:
    """curves.png: the rate, the losses and the monitored metric."""
    updates = binned(STEPS.rows(folder), max(1, steps // 600))
    evals = binned(EVALS.rows(folder), 1)
    others = [name for name in evals if name not in ("step", "epoch", "val_loss")]
    third = [metric] if metric in others else others[:1]
    # Fixed margins: a layout engine would draw everything twice, at the end of every job.
    with picture(
        folder / "curves.png", 3.7 * (2 + len(third)), 3, dpi=100, layout="none"
    ) as figure:
        margins = {"left": 0.07, "right": 0.98, "bottom": 0.16, "top": 0.9, "wspace": 0.25}
        rate, loss, *rest = figure.subplots(1, 2 + len(third), gridspec_kw=margins)
        rates = [name for name in updates if name == "lr" or name.startswith(("lr_", "group_lr_"))]
        for name in rates:
            rate.plot(*updates[name], label=name)
        rate.set(title="learning rate", ylim=(0, None))
        if 1 < len(rates) <= len(COLOURS):
            rate.legend(loc="upper right")
        loss.plot(*updates["loss"], label="training", linewidth=0.8)
        loss.plot(*evals["val_loss"], ".-", label="validation")
        if min(updates["loss"][1], default=0) > 0:
            log_scale(loss, "y")
        loss.set_title("loss")
        loss.legend(loc="upper right")
        for axes, name in zip(rest, third, strict=True):
            axes.plot(*evals[name], ".-", color=COLOURS[1])
            axes.set_title(name)
        for axes in (rate, loss, *rest):
            axes.set_xlabel("update")
            # Ticks are most of the time that this picture takes, and every job draws it.
            axes.locator_params(axis="x" if axes is loss else "both", nbins=4)
            axes.minorticks_off()
