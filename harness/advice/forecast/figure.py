"""The candidates' rates and forecasts, over the fitted runs."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from pathlib import Path

from harness.advice.forecast.forecaster import Forecast, Forecaster
from harness.store.plot import COLOURS, picture


def draw(forecaster: Forecaster, ranked: Mapping[str, Forecast], path: Path) -> None:
    """Of many candidates, the best few."""
    shown, fitted = list(ranked.items())[: len(COLOURS) - 2], forecaster.fitted_curves()
    with picture(path, 11, 4.4) as figure:
        rate, loss = figure.subplots(1, 2, width_ratios=[1, 1.5])
        for i, (run, law) in enumerate(zip(forecaster.runs, fitted, strict=True)):
            every, few = max(1, len(run.rates) // 1000), max(1, len(run.steps) // 60)
            rate.plot(
                range(0, len(run.rates), every), run.rates[::every], color="0.65", linewidth=1
            )
            loss.plot(
                run.steps[::few],
                run.losses[::few],
                ".",
                color="0.45",
                markersize=3,
                label="" if i else "the fitted runs",
            )
            loss.plot(
                law.steps,
                law.losses,
                color="0.65",
                linewidth=1,
                label="" if i else "the law on them",
            )
        for (label, own), colour in zip(shown, COLOURS, strict=False):
            rate.plot(own.steps, own.lr, color=colour)
            text = textwrap.fill(label.replace("scheduler.", ""), 60) + (
                "" if own.trusted else " (not to be trusted)"
            )
            loss.plot(own.steps, own.loss, color=colour, label=f"{own.loss[-1]:.4f}  {text}")
            loss.fill_between(
                own.steps,
                own.low,
                own.high,
                own.steps >= min(own.steps[-1] / 2, fitted[0].steps[0]),
                color=colour,
                alpha=0.12,
                linewidth=0,
            )
        lowest = min(*(own.low[-1] for _, own in shown), *(law.losses.min() for law in fitted))
        highest = max(
            *(own.loss[-1] for _, own in shown),
            *(law.losses[len(law.losses) // 5] for law in fitted),
        )
        loss.set(
            title=f"{forecaster.runs[0].metric}, with a 90% band",
            ylim=(lowest - 0.04 * (highest - lowest), highest + 0.25 * (highest - lowest)),
        )
        rate.set(title="learning rate", ylim=(0, None))
        loss.legend(loc="upper right", fontsize=8)
        for axes in (rate, loss):
            axes.set(xlabel="update", xlim=(0, None))
