"""Run the learning-rate range test on a config, and write its curve."""

from __future__ import annotations

import csv
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from harness.advice.range_test import (
    BlownUp,
    UntilDivergence,
    likely_range,
    moving_median,
    suggest_peak,
)
from harness.checks.plan import check_plan
from harness.config.plan import Plan
from harness.store.plot import COLOURS, log_scale, picture
from harness.store.schema import Config
from harness.system.files import atomic_write
from harness.system.process import is_first_rank, load_torch
from harness.system.signals import StopRequest

_SMOOTHING_WINDOWS = 60
"""The smoothing's width is the test's length divided by this."""


def find_lr(config: Config, start: float, end: float, steps: int, folder: Path) -> float | str:
    """Train at a rate that grows from `start` to `end`, and write the losses into `folder`.

    Returns the suggested peak rate, or a sentence on why there is none.
    """
    rates = [start * (end / start) ** (k / (steps - 1)) for k in range(steps)]
    curve = _train(Plan(_range_test_config(config, rates)), steps, folder)
    smooth_losses = moving_median(curve.losses, max(2, steps // _SMOOTHING_WINDOWS))
    peak = suggest_peak(curve.rates, curve.losses, smooth_losses, steps)
    if is_first_rank():
        _write_table(curve, smooth_losses, folder / "find_lr.csv")
        _draw(curve, smooth_losses, peak, folder / "find_lr.png")
    return peak


def _range_test_config(config: Config, rates: list[float]) -> Config:
    """Return the user's config with these rates, one batch size, and no evaluations or saves."""
    never_reached = len(rates) + 1
    trainer = config["trainer"] | {
        "duration": never_reached,
        "eval_every": never_reached if Plan(config).has_validation else None,
        "seconds_per_update": None,
        "stop_at": None,
        "checkpoint_every": None,
        "checkpoint_minutes": None,
        "keep_at": None,
    }
    return config | {
        "trainer": trainer,
        "scheduler": {"_target_": "harness.schedules.Explicit", "rates": rates},
        "data": {key: value for key, value in config["data"].items() if key != "batch_ramp"},
        "hooks": config["hooks"] | {"tensorboard": None},
    }


def _train(plan: Plan, steps: int, folder: Path) -> UntilDivergence:
    """Train until the loss blows up, and return the hook that has recorded the rates and losses."""
    check_plan(plan)
    load_torch()
    from harness.engine.loop import Diverged
    from harness.run.components import build_components
    from harness.run.training import build_training

    recorder = UntilDivergence()
    with build_components(plan) as components:
        training = build_training(
            components,
            folder,
            save=lambda: None,
            stop=StopRequest(),
            built_in_hooks={"range_test": recorder},
        )
        training.start()
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(BlownUp, Diverged):
            training.engine.fit(steps)
    return recorder


def _write_table(curve: UntilDivergence, smooth_losses: Sequence[float], path: Path) -> None:
    with atomic_write(path) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["lr", "loss", "smoothed_loss"])
        writer.writerows(zip(curve.rates, curve.losses, smooth_losses, strict=True))


def _draw(
    curve: UntilDivergence, smooth_losses: Sequence[float], peak: float | str, path: Path
) -> None:
    with picture(path, 6.5, 3.6) as figure:
        axes = figure.subplots()
        axes.plot(curve.rates, curve.losses, color="0.8", linewidth=0.8, label="loss")
        axes.plot(curve.rates, smooth_losses, color=COLOURS[0], label="smoothed")
        if not isinstance(peak, str):
            low, high = likely_range(peak)
            axes.axvspan(low, high, color=COLOURS[1], alpha=0.15, label=f"{low:g} to {high:g}")
        if smooth_losses:
            fall = smooth_losses[0] - min(smooth_losses)
            if fall > 0:  # show the valley, and not all of the blow-up after it
                axes.set_ylim(min(curve.losses) - 0.05 * fall, smooth_losses[0] + 0.4 * fall)
            log_scale(axes, "x")
        axes.set(xlabel="learning rate", ylabel="training loss")
        axes.legend(loc="lower left")
