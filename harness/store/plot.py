"""The look that every picture shares."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.errors import InputError
from harness.system.files import as_write_error

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#8C6D31"]
"""Mostly Okabe and Ito's palette, which colour-blind readers can tell apart."""

Series = dict[str, tuple[list[float], list[float]]]


_STYLE: Any = {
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


def styled() -> AbstractContextManager[None]:
    import matplotlib

    return matplotlib.rc_context(_STYLE)


@contextmanager
def picture(path: Path, width: float, height: float, **options: Any) -> Iterator[Figure]:
    """A figure that is saved when the block ends."""
    from matplotlib.figure import Figure

    with styled():
        figure = Figure((width, height), **{"dpi": 130, "layout": "constrained", **options})
        yield figure
        try:
            with as_write_error(path):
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


def mark_skips(axes: Any, steps: Iterable[float], colour: str, label: str | None = None) -> None:
    """Along the top of the panel."""
    if steps := list(steps):
        place = axes.get_xaxis_transform()
        axes.plot(steps, [0.98] * len(steps), "v", color=colour, transform=place, label=label)


def binned(rows: Iterable[Mapping[str, float]], width: int) -> Series:
    """Each column against `step`, averaged over `width` rows at a time, so memory stays flat."""
    series: Series = defaultdict(lambda: ([], []))
    counts: dict[str, int] = defaultdict(int)
    for row in rows:
        for name, value in row.items():
            if name == "loss" and row.get("skipped"):  # it would swamp its neighbours
                continue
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
