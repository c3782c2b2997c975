"""The benchmark's part on `forecast`: whole commands, on three logs of 25,000 updates."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np

from harness.advice.forecast.law import Law
from scripts.benchmark.timing import HARNESS, measure, race


def forecasts(folder: Path, rounds: int) -> None:
    k, steps = np.arange(25_000), np.arange(199, 25_000, 200)
    shapes = (np.ones(len(k)), (1 + np.cos(np.pi * k / len(k))) / 2, np.where(k < 15_000, 1, 0.3))
    law, logs = Law(0.003, len(k), weights=(2.5, 0.4, 0.001)), []
    for i, shape in enumerate(shapes):
        rates = 0.003 * np.minimum(1, (k + 1) / 200) * shape
        losses = law.losses(rates, steps) * np.random.default_rng(i).normal(1, 0.001, len(steps))
        logs.append(folder / f"{i}.csv")
        np.savetxt(
            logs[-1],
            np.c_[steps, rates[steps], losses],
            delimiter=",",
            header="step,lr,loss",
            comments="",
        )
    forecast = partial(measure, *HARNESS, "forecast", *logs)
    contenders = {
        "100,000 updates": partial(forecast, "scheduler=wsd", "trainer.duration=1e5"),
        "a million": partial(forecast, "scheduler=wsd", "trainer.duration=1e6"),
        "`--optimize`, 100,000": partial(
            forecast, "trainer.duration=1e5", "--optimize", "best.csv"
        ),
        "`--optimize`, a million": partial(
            forecast, "trainer.duration=1e6", "--optimize", "best.csv"
        ),
    }
    race("A forecast", contenders, rounds)
