"""report.png: the metric against what was swept, with rate and loss curves beside it."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

from harness.report.entries import Entry
from harness.report.optimum import PowerLaw
from harness.report.ranking import Ranking
from harness.report.rows import Row, amounts
from harness.store.plot import COLOURS, Series, binned, log_scale, mark_skips, picture
from harness.store.tables import STEPS

_MOST_CELLS, _MOST_DOTS, _MOST_SEEDS = 12, 20, 5


def draw(ranking: Ranking, path: Path) -> None:
    columns, has_law = ranking.columns, ranking.power_law is not None
    with picture(path, 13 + 3 * has_law, 4, dpi=150) as figure:
        main, *law, rate, loss = figure.subplots(
            1, 3 + has_law, width_ratios=[1.25, 1, 1, *[1] * has_law]
        )
        if ranking.power_law:
            _power_law(law[0], ranking, ranking.power_law)
        shown = ranking.leaders
        sizes = [len({row.settings[key] for row in ranking.rows}) for key in columns]
        if not any(row.values for row in ranking.rows):
            main.set_title("no run has finished")
        elif ranking.tune and _numeric(ranking.rows, ranking.tune):
            _lines(main, ranking, ranking.tune, shown[: len(COLOURS)])
        elif len(columns) == 1 and _numeric(ranking.rows, columns[0]):
            _lines(main, ranking, columns[0], shown[:1])
        elif len(columns) == 2 and max(sizes) <= _MOST_CELLS:
            _heat_map(main, ranking)
            if len(shown) > len(COLOURS) or not shown[0].entries[0].since:  # branches all show
                shown = ranking.best_of_each(columns[:1])
        else:
            _dots(main, ranking)
        shown = [row for row in shown if row.entries[0].result.step][: len(COLOURS)]
        if columns and not ranking.tune:
            order = _ordered(shown, columns[0])
            shown.sort(key=lambda row: order.index(row.settings[columns[0]]))
        _curves(rate, loss, shown)
        if shown:
            figure.legend(
                *rate.get_legend_handles_labels(),
                loc="outside lower right",
                ncols=min(3, len(shown)),
                fontsize=8,
            )


def _short(text: str, width: int) -> str:
    """Cut in the middle, since labels tend to differ at their ends."""
    return text if len(text) <= width else f"{text[: width // 3]}…{text[-2 * width // 3 + 1 :]}"


def _numeric(rows: Sequence[Row], key: str) -> dict[str, float] | None:
    return amounts(row.settings[key] for row in rows)


def _ordered(rows: Sequence[Row], key: str) -> list[str]:
    numbers = _numeric(rows, key)
    return sorted({row.settings[key] for row in rows}, key=numbers.__getitem__ if numbers else str)


def _lines(axes: Any, ranking: Ranking, key: str, leaders: Sequence[Row]) -> None:
    """The metric against one number, with a line for each of the `leaders`' other settings."""
    numbers, others = _numeric(ranking.rows, key) or {}, [k for k in ranking.columns if k != key]
    for leader, colour in zip(leaders, COLOURS, strict=False):
        rows = [r for r in ranking.rows if all(r.settings[k] == leader.settings[k] for k in others)]
        rows.sort(key=lambda row: numbers[row.settings[key]])
        x, means = [numbers[row.settings[key]] for row in rows], [row.mean for row in rows]
        margins = None if others else [row.margin or 0 for row in rows]
        axes.errorbar(x, means, margins, fmt="o-", color=colour, markersize=4, capsize=2)
        axes.plot(numbers[leader.settings[key]], leader.mean, "*", color=colour, markersize=12)
        lost = [at for at, row in zip(x, rows, strict=True) if not row.complete]
        axes.plot(lost, [0.03] * len(lost), "x", color=colour, transform=axes.get_xaxis_transform())
    positive = [value for value in numbers.values() if value > 0]
    gaps = [b - a for a, b in pairwise(sorted(numbers.values()))]
    if positive and max(positive) >= 8 * min(positive) and gaps and max(gaps) > 3 * min(gaps):
        if len(positive) == len(numbers):
            log_scale(axes, "x")
        else:
            axes.set_xscale("symlog", linthresh=min(positive), linscale=0.5)
            axes.xaxis.set_major_formatter("{x:g}")  # matplotlib's own is math, which is off
    if len(numbers) <= _MOST_CELLS:
        axes.set_xticks(list(numbers.values()), list(numbers))
        axes.set_xticks([], minor=True)
    if others:  # one collapsed setting would flatten all the rest
        best = [leader.mean for leader in leaders if leader.values]
        means = sorted(
            (r.mean for r in ranking.rows if r.values), reverse=ranking.monitor.mode == "max"
        )
        span = [*best, *means[: math.ceil(0.75 * len(means))]]
        pad = 0.1 * (max(span) - min(span)) or 0.01
        axes.set_ylim(min(span) - pad, max(span) + pad)
    crosses = "" if all(row.complete for row in ranking.rows) else " (x: a run did not finish)"
    axes.set(xlabel=key, title=ranking.heading + crosses)


def _power_law(axes: Any, ranking: Ranking, law: PowerLaw) -> None:
    carried = {at: law.at(at) for at in filter(None, [ranking.at_amount])}
    for points, style in ((law.optima, "o"), (carried, "*")):
        for at, own in points.items():
            axes.vlines(at, *own.interval, color=COLOURS[style == "*"])
            axes.plot(
                at, own.value, style, color=COLOURS[style == "*"], markersize=5 + 7 * (style == "*")
            )
    ends = [min([*law.optima, *carried]), max([*law.optima, *carried])]
    axes.plot(ends, [law.at(end).value for end in ends], "--", color="0.5", zorder=0)
    log_scale(axes, "x")
    log_scale(axes, "y")
    axes.set(xlabel=ranking.across, title=f"the fitted best {ranking.tune}")


def _heat_map(axes: Any, ranking: Ranking) -> None:
    from matplotlib import colormaps, patches

    across, up = ranking.columns
    xs, ys = _ordered(ranking.rows, across), _ordered(ranking.rows, up)
    ranked = [row for row in ranking.rows if row.values]
    means = sorted({row.mean for row in ranked}, reverse=ranking.monitor.mode == "min")
    for row in ranking.rows:
        x, y = xs.index(row.settings[across]), ys.index(row.settings[up])
        # Colour goes by rank: on a linear scale one collapsed run makes all the good ones alike.
        level = means.index(row.mean) / max(1, len(means) - 1) if row.values else None
        face = "0.92" if level is None else colormaps["Blues"](0.05 + 0.85 * level)
        axes.add_patch(
            patches.Rectangle(
                (x - 0.5, y - 0.5), 1, 1, facecolor=face, edgecolor="white", linewidth=2
            )
        )
        margin = "" if row.margin is None else f"\n± {row.margin:.3f}"
        lines = [f"{row.mean:.3f}{margin}"] if row.values else []
        lines += [] if row.complete else [textwrap.fill(row.status, 12)]
        style = {
            "color": "white" if level and level > 0.55 else "black",
            "size": min(9, 48 / max(len(xs), len(ys))),
        }
        axes.text(
            x,
            y,
            "\n".join(lines),
            ha="center",
            va="center",
            weight="bold" if row is ranked[0] else "normal",
            **style,
        )
    axes.set(xlim=(-0.5, len(xs) - 0.5), ylim=(-0.5, len(ys) - 0.5), xlabel=across, ylabel=up)
    axes.set_xticks(range(len(xs)), [_short(x, 14) for x in xs])
    axes.set_yticks(range(len(ys)), [_short(y, 20) for y in ys])
    axes.set_title(f"{ranking.heading} (darker ranks higher)")
    axes.grid(False)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _dots(axes: Any, ranking: Ranking) -> None:
    rows = [row for row in ranking.leaders if row.values][:_MOST_DOTS]
    places = range(len(rows))
    axes.errorbar(
        [r.mean for r in rows], places, xerr=[r.margin or 0 for r in rows], fmt="o", capsize=2
    )
    axes.set_yticks(places, [_short(", ".join(r.settings.values()) or r.label(), 36) for r in rows])
    axes.set(
        ylim=(len(rows) - 0.5, -0.5),
        title=ranking.heading,
        ylabel=textwrap.fill(_short(", ".join(ranking.columns), 120), 45),
    )


def _series(entry: Entry, start: int, end: int, points: int) -> Series:
    rows = (row for row in STEPS.rows(entry.path, end) if row["step"] >= start) if end else ()
    return binned(rows, max(1, (end - start) // points))


def _curves(rate: Any, loss: Any, rows: Sequence[Row]) -> None:
    positive = bool(rows)
    trunks = {row.entries[0].flat.get("parent.checkpoint"): row.entries[0] for row in rows}
    for i, entry in enumerate(entry for entry in trunks.values() if entry.since):
        style = {"color": "0.55", "zorder": 1}
        rate.plot(
            *_series(entry, 0, entry.since, 1000)["lr"], label=None if i else "trunk", **style
        )
        loss.plot(*_series(entry, 0, entry.since, 40)["loss"], **style)
    for row, colour in zip(rows, COLOURS, strict=False):
        since, steps = row.entries[0].since, row.entries[0].result.step
        seeds = [entry for entry in row.entries if entry.result.step == steps][:_MOST_SEEDS]
        exact = _series(seeds[0], max(0, since - 1), steps, 1000)
        rate.plot(*exact["lr"], color=colour, label=textwrap.fill(_short(row.label(), 160), 60))
        smooth = [
            _series(e, since, steps, 60 * (steps - since) // steps or 1)["loss"] for e in seeds
        ]
        means = [fmean(own) for own in zip(*(values for _, values in smooth), strict=False)]
        root = [own[-1:] for own in _series(seeds[0], 0, since, 40)["loss"]]
        loss.plot([*root[0], *smooth[0][0][: len(means)]], [*root[1], *means], color=colour)
        if "skipped" in exact:
            mark_skips(
                loss, (r["step"] for r in STEPS.rows(seeds[0].path) if r.get("skipped")), colour
            )
        positive = positive and not any(value <= 0 for value in [*root[1], *means])
    rate.set(title="learning rate", xlabel="update", ylim=(0, None))
    loss.set(title="training loss (smoothed, mean of seeds)", xlabel="update")
    if positive:
        log_scale(loss, "y")
