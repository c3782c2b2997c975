"""Curves in the terminal, in Braille dots."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Mapping, Sequence
from itertools import cycle, pairwise

import plotille

_COLOURS = ("blue", "red", "green", "magenta", "yellow", "cyan")
_ROWS, _MARGIN, _TICK = 13, 10, 10

Points = Sequence[tuple[float, float]]


def chart(curves: Mapping[str, Points], updates: int) -> str:
    """Rates against updates, both from 0. In a terminal, several curves get colours and a key."""
    width = max(20, min(shutil.get_terminal_size().columns, 110) - _MARGIN - 16) // _TICK * _TICK
    top = max(rate for points in curves.values() for _, rate in points) or 1
    # The canvas counts in dots, two across and four up a character, so that both ends are on it.
    canvas = plotille.Canvas(width, _ROWS, xmax=2 * width, ymax=4 * _ROWS)
    across, up = (2 * width - 1) / updates, (4 * _ROWS - 1) / top
    colours = dict(zip(curves, cycle(_COLOURS), strict=False)) if sys.stdout.isatty() else {}
    for label, points in curves.items():
        dots = [(step * across, rate * up) for step, rate in points]
        for start, end in pairwise([dots[0], *dots]):
            canvas.line(*start, *end, color=colours.get(label))
    rates = {row: f"{top * (1 - row / (_ROWS - 1)):.3g}" for row in range(0, _ROWS, 3)}
    rows = canvas.plot("\n").split("\n")
    style = f"<{_TICK}{'d' if updates < 10**9 else '.3g'}"
    ticks = (format(round(updates * at / width), style) for at in range(0, width + 1, _TICK))
    key = [plotille.color(f"⠤⠤ {label}", colour) for label, colour in colours.items()]
    return "\n".join(
        [
            f"{'lr':>{_MARGIN}}",
            *(f"{rates.get(i, ''):>{_MARGIN}} |{row}" for i, row in enumerate(rows)),
            f"{'':{_MARGIN}} +" + "|".ljust(_TICK, "-") * (width // _TICK) + "| update",
            f"{'':{_MARGIN}}  {''.join(ticks)}".rstrip(),
            *(key if len(key) > 1 else ()),
        ]
    )
