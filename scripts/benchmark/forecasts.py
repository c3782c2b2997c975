"""The benchmark's part on `forecast`: whole commands, on three logs of 25,000 updates."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np

from harness.advice.forecast.law import Law
from scripts.benchmark.timing import HARNESS, measure, race

UPDATES = 25_000
EVAL_EVERY = 200
WARMUP = 200
PEAK = 0.003


def write_logs(folder: Path) -> list[Path]:
    """Write noisy logs of a known law, under a constant rate, a cosine and a drop."""
    steps = np.arange(UPDATES)
    evaluated = np.arange(EVAL_EVERY - 1, UPDATES, EVAL_EVERY)
    constant = np.ones(UPDATES)
    cosine = (1 + np.cos(np.pi * steps / UPDATES)) / 2
    drop = np.where(steps < 15_000, 1, 0.3)
    law = Law(PEAK, UPDATES, weights=(2.5, 0.4, 0.001))
    logs = []
    for seed, shape in enumerate([constant, cosine, drop]):
        rates = PEAK * np.minimum(1, (steps + 1) / WARMUP) * shape
        noise = np.random.default_rng(seed).normal(1, 0.001, len(evaluated))
        losses = law.losses(rates, evaluated) * noise
        rows = np.column_stack([evaluated, rates[evaluated], losses])
        log = folder / f"{seed}.csv"
        np.savetxt(log, rows, delimiter=",", header="step,lr,loss", comments="")
        logs.append(log)
    return logs


def forecasts(folder: Path, rounds: int) -> None:
    """Time a forecast of a long run, and the search for its best schedule."""
    forecast = partial(measure, *HARNESS, "forecast", *write_logs(folder))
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
