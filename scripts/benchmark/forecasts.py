"""The benchmark's part on `forecast`: whole commands, on three logs and on very long ones."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from harness.advice.forecast.law import Law
from harness.logs.reading import MAX_BYTES
from harness.store.events import EventFile
from scripts.benchmark.timing import HARNESS, measure, race

UPDATES = 25_000
EVAL_EVERY = 200
WARMUP = 200
PEAK = 0.003
LONG_LOG_ROWS = (100_000, 1_000_000)
READ_LOG = """
import sys
from harness.advice.forecast.log_options import LogOptions
from harness.advice.forecast.sources import read_sources
read_sources(sys.argv[1:], LogOptions())
"""

Row = dict[str, float]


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


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    """Write a log in CSV."""
    lines = [",".join(map(str, row.values())) for row in rows]
    path.write_text("\n".join([",".join(rows[0]), *lines]))


def write_json_lines(path: Path, rows: Sequence[Row]) -> None:
    """Write a log in JSON Lines."""
    path.write_text("\n".join(map(json.dumps, rows)))


def write_trainer_state(path: Path, rows: Sequence[Row]) -> None:
    """Write a log as transformers' Trainer does."""
    path.write_text(json.dumps({"best_global_step": None, "log_history": rows}, indent=2))


def write_events(path: Path, rows: Sequence[Row]) -> None:
    """Write a folder with an event file, which has one event for each row."""
    file = EventFile(path)
    for row in rows:
        scalars = {name: value for name, value in row.items() if name != "step"}
        file.scalars(scalars, int(row["step"]), wall_time=0)
    file.close()


FORMATS: dict[str, Callable[[Path, Sequence[Row]], None]] = {
    "CSV": write_csv,
    "JSON Lines": write_json_lines,
    "trainer_state.json": write_trainer_state,
    "event files": write_events,
}


def long_log_rows(count: int) -> list[Row]:
    """Return a row for each update of a run with a linear decay."""
    rows = []
    for step in range(1, count + 1):
        rate = PEAK * (1 - step / count)
        rows.append({"step": step, "learning_rate": rate, "eval_loss": 2 + step**-0.5})
    return rows


def long_logs(folder: Path, rounds: int, row_counts: Sequence[int] = LONG_LOG_ROWS) -> None:
    """Time the reading of long logs in each format, and the refusal of one past the limit."""
    for name, write in FORMATS.items():
        contenders = {}
        for count in row_counts:
            path = folder / f"{write.__name__}-{count}"
            write(path, long_log_rows(count))
            contenders[f"{count:,} rows"] = partial(measure, "-c", READ_LOG, path)

        too_long = folder / f"{write.__name__}-too-long"
        write(too_long, long_log_rows(10))
        file = next(too_long.iterdir()) if too_long.is_dir() else too_long
        os.truncate(file, MAX_BYTES + 1)
        refusal = partial(measure, *HARNESS, "forecast", too_long, status=2)
        race(f"Reading a log: {name}", contenders | {"past the limit, refused": refusal}, rounds)


def forecasts(folder: Path, rounds: int) -> None:
    """Time a forecast of a long run, the search for its best schedule, and reading long logs."""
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
