"""This draws learning-rate curves in the terminal, in Braille dots."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Mapping, Sequence
from itertools import cycle, pairwise

import plotille

_COLOURS = ("blue", "red", "green", "magenta", "yellow", "cyan")

# These sizes are in characters.
_HEIGHT = 13
_LEFT_MARGIN = 10
_RIGHT_MARGIN = 16
_MIN_PLOT_WIDTH = 20
_MAX_CHART_WIDTH = 110
_COLUMNS_PER_TICK = 10
_ROWS_PER_TICK = 3

# A Braille character has so many dots.
_DOTS_ACROSS = 2
_DOTS_UP = 4

Points = Sequence[tuple[float, float]]


def chart(curves: Mapping[str, Points], updates: int) -> str:
    """Return a chart of labelled curves of (update, rate), with both axes starting from 0.

    In a terminal, several curves get colours and a legend.
    """
    width = _plot_width()
    top_rate = max(_peak(points) for points in curves.values()) or 1
    colours = dict(zip(curves, cycle(_COLOURS), strict=False)) if sys.stdout.isatty() else {}

    # The canvas counts in dots, so that both ends of each axis are on it.
    canvas = plotille.Canvas(width, _HEIGHT, xmax=_DOTS_ACROSS * width, ymax=_DOTS_UP * _HEIGHT)
    dots_per_update = (_DOTS_ACROSS * width - 1) / updates
    dots_per_rate = (_DOTS_UP * _HEIGHT - 1) / top_rate
    for label, points in curves.items():
        dots = [(step * dots_per_update, rate * dots_per_rate) for step, rate in points]
        # The first dot is repeated, so that a curve of one point is drawn too.
        for start, end in pairwise([dots[0], *dots]):
            canvas.line(*start, *end, color=colours.get(label))

    lines = [f"{'lr':>{_LEFT_MARGIN}}"]
    for index, row in enumerate(canvas.plot("\n").split("\n")):
        lines.append(f"{_rate_label(index, top_rate):>{_LEFT_MARGIN}} |{row}")
    lines += _update_axis(width, updates)
    if len(colours) > 1:
        lines += [plotille.color(f"⠤⠤ {label}", colour) for label, colour in colours.items()]
    return "\n".join(lines)


def _peak(points: Points) -> float:
    return max(rate for _, rate in points)


def _plot_width() -> int:
    """Return the characters across the plot: as many whole ticks as fit the terminal."""
    chart_width = min(shutil.get_terminal_size().columns, _MAX_CHART_WIDTH)
    available = max(_MIN_PLOT_WIDTH, chart_width - _LEFT_MARGIN - _RIGHT_MARGIN)
    return available // _COLUMNS_PER_TICK * _COLUMNS_PER_TICK


def _rate_label(row: int, top_rate: float) -> str:
    if row % _ROWS_PER_TICK:
        return ""
    return f"{top_rate * (1 - row / (_HEIGHT - 1)):.3g}"


def _update_axis(width: int, updates: int) -> list[str]:
    """Return the two lines under the plot: the ruler, and its numbers."""
    margin = " " * _LEFT_MARGIN
    ruler = "|".ljust(_COLUMNS_PER_TICK, "-") * (width // _COLUMNS_PER_TICK)
    fits_in_full = len(str(updates)) < _COLUMNS_PER_TICK
    number_format = "d" if fits_in_full else ".3g"
    numbers = ""
    for column in range(0, width + 1, _COLUMNS_PER_TICK):
        numbers += format(round(updates * column / width), number_format).ljust(_COLUMNS_PER_TICK)
    return [f"{margin} +{ruler}| update", f"{margin}  {numbers}".rstrip()]
