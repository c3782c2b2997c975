"""Run the range test on a config, and write its curve."""

from __future__ import annotations

import csv
from contextlib import suppress
from pathlib import Path

from harness.advice.range_test import BlownUp, UntilDivergence, smoothed, suggest_peak
from harness.checks.plan import check_plan
from harness.config.plan import Plan
from harness.store.plot import COLOURS, log_scale, picture
from harness.store.schema import Config
from harness.system.files import atomic_write
from harness.system.process import is_first_rank, load_torch
from harness.system.signals import StopRequest


def find_lr(config: Config, start: float, end: float, steps: int, folder: Path) -> float | str:
    """The suggested peak, or why there is none."""
    rates = [start * (end / start) ** (k / (steps - 1)) for k in range(steps)]
    # One update longer than is run, so that it never evaluates or saves.
    lengths = {"duration": steps + 1, "eval_every": steps + 1}
    never = dict.fromkeys(("stop_at", "checkpoint_every", "checkpoint_minutes", "keep_at"))
    test = {
        "trainer": config["trainer"] | lengths | never,
        "scheduler": {"_target_": "harness.schedules.Explicit", "rates": rates},
        "data": {key: value for key, value in config["data"].items() if key != "batch_ramp"},
        "hooks": config["hooks"] | {"tensorboard": None},
    }
    seen = _trained(Plan(config | test), steps, folder)
    smooth = smoothed(seen.losses, max(2, steps // 60))
    peak = suggest_peak(seen.rates, seen.losses, smooth, steps)
    if is_first_rank():
        _write(seen, smooth, peak, folder)
    return peak


def _trained(plan: Plan, steps: int, folder: Path) -> UntilDivergence:
    check_plan(plan)
    load_torch()
    from harness.engine.loop import Diverged
    from harness.run.components import build_components

    seen = UntilDivergence()
    with build_components(plan) as parts:
        engine = parts.engine(folder, lambda: None, StopRequest(), range_test=seen)
        parts.start(engine)
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(BlownUp, Diverged):
            engine.fit(steps)
    return seen


def _write(seen: UntilDivergence, smooth: list[float], peak: float | str, folder: Path) -> None:
    with atomic_write(folder / "find_lr.csv") as file:
        rows = zip(seen.rates, seen.losses, smooth, strict=True)
        csv.writer(file, lineterminator="\n").writerows([("lr", "loss", "smoothed_loss"), *rows])
    with picture(folder / "find_lr.png", 6.5, 3.6) as figure:
        axes = figure.subplots()
        axes.plot(seen.rates, seen.losses, color="0.8", linewidth=0.8, label="loss")
        axes.plot(seen.rates, smooth, color=COLOURS[0], label="smoothed")
        if not isinstance(peak, str):
            axes.axvline(peak, color=COLOURS[1], linestyle="--", label=f"suggested peak, {peak:g}")
        if smooth and (fall := smooth[0] - min(smooth)) > 0:
            axes.set_ylim(min(seen.losses) - 0.05 * fall, smooth[0] + 0.4 * fall)
        if smooth:
            log_scale(axes, "x")
        axes.set(xlabel="learning rate", ylabel="training loss")
        axes.legend(loc="lower left")
