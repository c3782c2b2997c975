"""Draw the ranked metric against the swept settings: as lines, a heat map or a list of dots."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from harness.report.labels import ordered_values, shorten
from harness.report.optimum import Estimate, PowerLaw
from harness.report.quantities import parse_numbers
from harness.report.ranking import Ranking
from harness.report.rows import Row
from harness.store.plot import COLOURS, log_scale

MAX_TICKS = 12
"""The most values of a key that can each have a label on an axis."""

_MAX_DOTS = 20
_CROSS_HEIGHT = 0.03  # where unfinished runs are marked, as a share of the panel's height
_SHARE_IN_VIEW = 0.75  # of the rows, where several lines share a panel
# A grid is drawn on a log axis if its values span this ratio, and its gaps that one.
_LOG_VALUE_RATIO = 8
_LOG_GAP_RATIO = 3
_DARK_SHADE = 0.55  # a heat map's darker cells need white text


def draw_lines(axes: Any, ranking: Ranking, key: str, contenders: Sequence[Row]) -> None:
    """Plot the metric against the numeric setting `key`, with a line for each of `contenders`.

    A contender is drawn as a star. Its line joins the rows that differ from it in `key` alone.
    """
    numbers = parse_numbers(row.settings[key] for row in ranking.rows) or {}
    other_keys = ranking.columns_except(key)
    for contender, colour in zip(contenders, COLOURS, strict=False):
        rows = ranking.rows_matching(contender, other_keys)
        rows.sort(key=lambda row: numbers[row.settings[key]])
        x = [numbers[row.settings[key]] for row in rows]
        means = [row.mean for row in rows]
        margins = None  # the error bars of several lines would hide each other
        if not other_keys:
            margins = [row.margin or 0 for row in rows]
        axes.errorbar(x, means, margins, fmt="o-", color=colour, markersize=4, capsize=2)

        best_x = numbers[contender.settings[key]]
        axes.plot(best_x, contender.mean, "*", color=colour, markersize=12)
        unfinished_x = [numbers[row.settings[key]] for row in rows if not row.complete]
        heights = [_CROSS_HEIGHT] * len(unfinished_x)
        axes.plot(unfinished_x, heights, "x", color=colour, transform=axes.get_xaxis_transform())

    _scale_x_axis(axes, numbers)
    if other_keys:
        _zoom_to_good_rows(axes, ranking, contenders)
    title = ranking.heading
    if not all(row.complete for row in ranking.rows):
        title += " (x: a run did not finish)"
    axes.set(xlabel=key, title=title)


def draw_heat_map(axes: Any, ranking: Ranking) -> None:
    """Draw a ranking with two columns as a grid of cells, each with its mean score."""
    from matplotlib import colormaps, patches

    x_key, y_key = ranking.columns
    x_values = ordered_values(ranking.rows, x_key)
    y_values = ordered_values(ranking.rows, y_key)
    scored = [row for row in ranking.rows if row.scores]
    worst_first = sorted({row.mean for row in scored}, reverse=ranking.monitor.mode == "min")
    font_size = min(9, 48 / max(len(x_values), len(y_values)))

    for row in ranking.rows:
        x = x_values.index(row.settings[x_key])
        y = y_values.index(row.settings[y_key])
        fill: Any = "0.92"
        shade = 0.0
        if row.scores:
            # Colour goes by rank: on a linear scale one collapsed run makes all good ones alike.
            shade = worst_first.index(row.mean) / max(1, len(worst_first) - 1)
            fill = colormaps["Blues"](0.05 + 0.85 * shade)
        corner = (x - 0.5, y - 0.5)
        cell = patches.Rectangle(corner, 1, 1, facecolor=fill, edgecolor="white", linewidth=2)
        axes.add_patch(cell)
        axes.text(
            x,
            y,
            _cell_text(row),
            ha="center",
            va="center",
            weight="bold" if row is scored[0] else "normal",
            color="white" if shade > _DARK_SHADE else "black",
            size=font_size,
        )

    axes.set(xlim=(-0.5, len(x_values) - 0.5), ylim=(-0.5, len(y_values) - 0.5))
    axes.set(xlabel=x_key, ylabel=y_key)
    axes.set_xticks(range(len(x_values)), [shorten(value, 14) for value in x_values])
    axes.set_yticks(range(len(y_values)), [shorten(value, 20) for value in y_values])
    axes.set_title(f"{ranking.heading} (darker ranks higher)")
    axes.grid(False)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def draw_dots(axes: Any, ranking: Ranking) -> None:
    """List the best rows from the top down, each as a dot at its mean with an error bar."""
    scored = [row for row in ranking.contenders if row.scores]
    rows = scored[:_MAX_DOTS]
    heights = range(len(rows))
    means = [row.mean for row in rows]
    margins = [row.margin or 0 for row in rows]
    axes.errorbar(means, heights, xerr=margins, fmt="o", capsize=2)

    labels = []
    for row in rows:
        label = ", ".join(row.settings.values()) or row.label()
        labels.append(shorten(label, 36))
    axes.set_yticks(heights, labels)
    keys = shorten(", ".join(ranking.columns), 120)
    axes.set(ylim=(len(rows) - 0.5, -0.5), title=ranking.heading, ylabel=textwrap.fill(keys, 45))


def draw_power_law(axes: Any, ranking: Ranking, law: PowerLaw) -> None:
    """Plot one setting's best value against another setting, such as the rate against the width.

    The fitted power law is a dashed line, and its prediction at `ranking.at_number` is a star.
    """
    scales = list(law.optima)
    for scale, optimum in law.optima.items():
        _draw_estimate(axes, scale, optimum, "o", COLOURS[0], size=5)
    if ranking.at_number:
        scales.append(ranking.at_number)
        prediction = law.at(ranking.at_number)
        _draw_estimate(axes, ranking.at_number, prediction, "*", COLOURS[1], size=12)
    ends = [min(scales), max(scales)]
    axes.plot(ends, [law.at(end).value for end in ends], "--", color="0.5", zorder=0)
    log_scale(axes, "x")
    log_scale(axes, "y")
    axes.set(xlabel=ranking.across, title=f"the fitted best {ranking.tune}")


def _scale_x_axis(axes: Any, numbers: dict[str, float]) -> None:
    """Use a log axis for a grid that was swept in ratios, and label each value of a small grid."""
    values = list(numbers.values())
    positive = [value for value in values if value > 0]
    gaps = [higher - lower for lower, higher in pairwise(sorted(values))]
    is_wide = bool(positive) and max(positive) >= _LOG_VALUE_RATIO * min(positive)
    is_uneven = bool(gaps) and max(gaps) > _LOG_GAP_RATIO * min(gaps)
    if is_wide and is_uneven:
        if len(positive) == len(values):
            log_scale(axes, "x")
        else:
            axes.set_xscale("symlog", linthresh=min(positive), linscale=0.5)
            # The default tick labels are mathtext, which the plot style does not parse.
            axes.xaxis.set_major_formatter("{x:g}")
    if len(values) <= MAX_TICKS:
        axes.set_xticks(values, list(numbers))
        axes.set_xticks([], minor=True)


def _zoom_to_good_rows(axes: Any, ranking: Ranking, contenders: Sequence[Row]) -> None:
    """Leave the worst rows out of view, since one collapsed setting would flatten all the rest."""
    means = [row.mean for row in ranking.rows if row.scores]
    means.sort(reverse=ranking.monitor.mode == "max")
    in_view = [row.mean for row in contenders if row.scores]
    in_view += means[: math.ceil(_SHARE_IN_VIEW * len(means))]
    padding = 0.1 * (max(in_view) - min(in_view)) or 0.01
    axes.set_ylim(min(in_view) - padding, max(in_view) + padding)


def _cell_text(row: Row) -> str:
    lines = []
    if row.scores:
        lines.append(f"{row.mean:.3f}")
    if row.margin is not None:
        lines.append(f"± {row.margin:.3f}")
    if not row.complete:
        lines.append(textwrap.fill(row.status, 12))
    return "\n".join(lines)


def _draw_estimate(
    axes: Any, x: float, estimate: Estimate, marker: str, colour: str, size: int
) -> None:
    low, high = estimate.interval
    axes.vlines(x, low, high, color=colour)
    axes.plot(x, estimate.value, marker, color=colour, markersize=size)
