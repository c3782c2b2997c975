"""Draw the candidates' rates and forecast losses, over those of the fitted runs."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.advice.forecast.curves import LossCurve
from harness.advice.forecast.forecaster import Forecast, Forecaster
from harness.advice.forecast.law import Points
from harness.store.plot import COLOURS, picture

_MAX_CANDIDATES = len(COLOURS) - 2  # the palette's last two colours are black and brown
# About how many of a fitted run's rates and measured losses are drawn.
_RATE_POINTS = 1000
_LOSS_POINTS = 60


def draw(forecaster: Forecaster, ranked: Mapping[str, Forecast], path: Path) -> None:
    """Save a picture of the first few of `ranked`, which holds forecasts by label, best first."""
    labels = list(ranked)[:_MAX_CANDIDATES]
    fitted = forecaster.fitted_losses()
    first_fitted_step = int(fitted[0].steps[0])
    with picture(path, 11, 4.4) as figure:
        rate_axes, loss_axes = figure.subplots(1, 2, width_ratios=[1, 1.5])
        for index, (curve, law_points) in enumerate(zip(forecaster.runs, fitted, strict=True)):
            _draw_fitted_run(rate_axes, loss_axes, curve, law_points, in_legend=index == 0)
        for label, colour in zip(labels, COLOURS, strict=False):
            forecast = ranked[label]
            rate_axes.plot(forecast.steps, forecast.lr, color=colour)
            _draw_forecast(loss_axes, label, forecast, colour, first_fitted_step)

        loss_limits = _loss_limits([ranked[label] for label in labels], fitted)
        loss_axes.set(title=f"{forecaster.runs[0].metric}, with a 90% band", ylim=loss_limits)
        rate_axes.set(title="learning rate", ylim=(0, None))
        loss_axes.legend(loc="upper right", fontsize=8)
        for axes in (rate_axes, loss_axes):
            axes.set(xlabel="update", xlim=(0, None))


def _draw_fitted_run(
    rate_axes: Any, loss_axes: Any, curve: LossCurve, law_points: Points, in_legend: bool
) -> None:
    """Draw a run in grey: its rates, its measured losses as dots, and the law's as a line."""
    stride = max(1, len(curve.rates) // _RATE_POINTS)
    steps = range(0, len(curve.rates), stride)
    rate_axes.plot(steps, curve.rates[::stride], color="0.65", linewidth=1)

    stride = max(1, len(curve.steps) // _LOSS_POINTS)
    label = "the fitted runs" if in_legend else ""
    loss_axes.plot(
        curve.steps[::stride], curve.losses[::stride], ".", color="0.45", markersize=3, label=label
    )
    label = "the law on them" if in_legend else ""
    loss_axes.plot(law_points.steps, law_points.losses, color="0.65", linewidth=1, label=label)


def _draw_forecast(
    axes: Any, label: str, forecast: Forecast, colour: str, first_fitted_step: int
) -> None:
    text = textwrap.fill(label.replace("scheduler.", ""), 60)
    if not forecast.trusted:
        text += " (not to be trusted)"
    axes.plot(forecast.steps, forecast.loss, color=colour, label=f"{forecast.loss[-1]:.4f}  {text}")
    # Before the fitted steps the band is so wide that it would cover the picture.
    band_start = min(forecast.steps[-1] / 2, first_fitted_step)
    axes.fill_between(
        forecast.steps,
        forecast.low,
        forecast.high,
        where=forecast.steps >= band_start,
        color=colour,
        alpha=0.12,
        linewidth=0,
    )


def _loss_limits(forecasts: Sequence[Forecast], fitted: Sequence[Points]) -> tuple[float, float]:
    """Return limits that show how every curve ends, and leave out the steep first fall."""
    lows = [forecast.low[-1] for forecast in forecasts]
    highs = [forecast.loss[-1] for forecast in forecasts]
    for points in fitted:
        lows.append(points.losses.min())
        highs.append(points.losses[len(points.losses) // 5])
    span = max(highs) - min(lows)
    return min(lows) - 0.04 * span, max(highs) + 0.25 * span
