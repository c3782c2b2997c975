"""Train the study's runs in this process, and remember each result by its settings."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from harness.config.app import App
from harness.run.start import train
from harness.store.tables import STEPS
from scripts.tune_study.works import Schedule, Work

CACHE = Path("results.jsonl")
CHECKS_PER_RUN = 4
"""A pruner may look at the training loss after each of this many parts of a run."""


def cached(key: Sequence[str], measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return what `measure` gave for this key, which is measured only once in a study's folder."""
    if CACHE.exists():
        for line in CACHE.read_text("utf-8").splitlines():
            record: dict[str, Any] = json.loads(line)
            if record["key"] == list(key):
                return record
    start = time.process_time()
    record = {"key": list(key), **measure()}
    record["cpu_seconds"] = round(time.process_time() - start, 2)
    with CACHE.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")
    return record


def run(
    work: Work, schedule: Schedule, peak: float, updates: int | None = None, seed: int = 0
) -> dict[str, Any]:
    """Return a run's last validation `loss`, and its mean `training` loss in each of its parts."""
    overrides = [*work.arguments(updates), *schedule, f"optimizer.lr={peak:.3g}", f"seed={seed}"]
    return cached(overrides, lambda: _train(overrides))


def _train(overrides: list[str]) -> dict[str, Any]:
    app = App()
    job = app.job(app.compose(overrides))
    # As a trial of its whole length, it is the same run, and writes no checkpoint or picture.
    job.config["trial"] = {"updates": job.config["trainer"]["duration"]}
    with TemporaryDirectory() as folder:
        result = train(job.plan(), Path(folder), job.launch).result
        losses = [row["loss"] for row in STEPS.rows(Path(folder))]
    if result.status != "finished":
        return {"loss": math.inf, "training": [], "updates": result.step}
    size = len(losses) // CHECKS_PER_RUN
    parts = [fmean(losses[part * size : (part + 1) * size]) for part in range(CHECKS_PER_RUN)]
    return {"loss": result.metrics["val_loss"], "training": parts, "updates": result.step}
