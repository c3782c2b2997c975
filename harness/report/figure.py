"""Lay out report.png: the metric against what was swept, with rate and loss curves beside it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from harness.report.curve_panels import draw_curves
from harness.report.labels import ordered_values
from harness.report.metric_panels import (
    MAX_TICKS,
    draw_dots,
    draw_heat_map,
    draw_lines,
    draw_power_law,
)
from harness.report.quantities import parse_numbers
from harness.report.ranking import Ranking
from harness.report.rows import Row
from harness.store.plot import COLOURS, picture

_MAX_LEGEND_COLUMNS = 3


def draw(ranking: Ranking, path: Path) -> None:
    """Save the report's picture at `path`. A power law, if there is one, gets a fourth panel."""
    width = 13
    width_ratios = [1.25, 1, 1]
    if ranking.power_law:
        width += 3
        width_ratios.append(1)

    with picture(path, width, 4, dpi=150) as figure:
        panels = figure.subplots(1, len(width_ratios), width_ratios=width_ratios)
        rate_axes, loss_axes = panels[-2:]
        if ranking.power_law:
            draw_power_law(panels[1], ranking, ranking.power_law)
        featured = _draw_metric(panels[0], ranking)
        rows = _rows_with_curves(ranking, featured)
        draw_curves(rate_axes, loss_axes, rows)
        if rows:
            handles, labels = rate_axes.get_legend_handles_labels()
            columns = min(_MAX_LEGEND_COLUMNS, len(rows))
            figure.legend(handles, labels, loc="outside lower right", ncols=columns, fontsize=8)


def _draw_metric(axes: Any, ranking: Ranking) -> list[Row]:
    """Draw the chart that suits the swept keys. Returns the rows whose curves go beside it."""
    columns = ranking.columns
    contenders = ranking.contenders
    if not any(row.scores for row in ranking.rows):
        has_finished = any(entry.result.status == "finished" for entry in ranking.entries)
        axes.set_title("no run has a validation score" if has_finished else "no run has finished")
        axes.set_axis_off()
    elif ranking.tune and _is_numeric(ranking, ranking.tune):
        draw_lines(axes, ranking, ranking.tune, contenders[: len(COLOURS)])
    elif len(columns) == 1 and _is_numeric(ranking, columns[0]):
        draw_lines(axes, ranking, columns[0], contenders[:1])
    elif len(columns) == 2 and all(_count_values(ranking, key) <= MAX_TICKS for key in columns):
        draw_heat_map(axes, ranking)
        # Branches all show, if there are colours enough. Any other grid shows its columns' best.
        are_branches = contenders[0].entries[0].branch_step > 0
        if not are_branches or len(contenders) > len(COLOURS):
            return ranking.best_of_each(columns[:1])
    else:
        draw_dots(axes, ranking)
    return contenders


def _rows_with_curves(ranking: Ranking, featured: list[Row]) -> list[Row]:
    """Return the best of the rows that have trained, one for each colour, in the legend's order."""
    trained = [row for row in featured if row.entries[0].result.step]
    rows = trained[: len(COLOURS)]
    if ranking.columns and not ranking.tune:  # with `tune`, the colours match the metric's lines
        key = ranking.columns[0]
        order = ordered_values(rows, key)
        rows.sort(key=lambda row: order.index(row.settings[key]))
    return rows


def _is_numeric(ranking: Ranking, key: str) -> bool:
    return bool(parse_numbers(row.settings[key] for row in ranking.rows))


def _count_values(ranking: Ranking, key: str) -> int:
    return len({row.settings[key] for row in ranking.rows})
