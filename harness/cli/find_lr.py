"""Raise the rate exponentially over a short run, and suggest a peak."""

from __future__ import annotations

import csv
from contextlib import suppress
from pathlib import Path

from harness.advice.range_test import BlownUp, UntilDivergence, smoothed, suggest_peak
from harness.build import Plan
from harness.cli.arguments import Parser, app_for, path, refuse_sweeps
from harness.config.overrides import key_of
from harness.errors import InputError, number, whole
from harness.files import replacing
from harness.process import load_torch
from harness.runs.plot import COLOURS, log_scale, picture
from harness.shell import command, short
from harness.signals import StopRequest


def run(arguments: list[str]) -> int:
    parser = Parser("find-lr", __doc__)
    parser.add_argument("--start", type=float, default=1e-5, help="the first rate (%(default)s)")
    parser.add_argument("--end", type=float, default=10, help="the last rate (%(default)s)")
    parser.add_argument(
        "--steps", type=int, default=300, help="updates from one to the other (%(default)s)"
    )
    args = parser.with_overrides(arguments)
    refuse_sweeps(args.overrides)
    start, steps = (
        number("--start", args.start, strict=True),
        whole("--steps", args.steps, 30, 10**5),
    )
    end = number("--end", args.end, start, strict=True)
    if "optimizer.lr" in map(key_of, args.overrides):
        raise InputError(
            "optimizer.lr", "is what this command looks for. Set its range with --start and --end"
        )
    app = app_for(args)
    composed = app.compose(args.overrides)
    job, folder = app.job(composed), path(str(composed.hydra.run.dir))
    key = (
        "scheduler.peak"
        if Plan(job.config).scheduler(job.chosen).curve.absolute
        else "optimizer.lr"
    )
    rates = [start * (end / start) ** (k / (steps - 1)) for k in range(steps)]
    # One update longer than is run, so that it never evaluates or saves.
    lengths = {"duration": steps + 1, "stop_at": None, "eval_every": None, "checkpoint_every": None}
    trainer = {**job.config["trainer"], **lengths, "checkpoint_minutes": None}
    scheduler = {"_target_": "harness.schedules.Explicit", "rates": rates}
    hooks = {**job.config["hooks"], "tensorboard": None}
    seen = _range_test(
        Plan({**job.config, "trainer": trainer, "scheduler": scheduler, "hooks": hooks}),
        steps,
        folder,
    )
    smooth = smoothed(seen.losses, max(2, steps // 60))
    peak = suggest_peak(seen.rates, seen.losses, smooth, steps)
    _write(seen, smooth, peak, folder)
    print(f"The curve: {short(folder / 'find_lr.png')} (and .csv)")
    if isinstance(peak, str):
        print(f"No suggestion: {peak}.")
        return 1
    replaced = ("scheduler.peak", "scheduler.base_lr", "scheduler.dim")
    kept = [argument for argument in job.launch["command"] if key_of(argument) not in replaced]
    print(f"Suggested: {key}={peak:g}\n  {command(*kept, f'{key}={peak:g}')}")
    return 0


def _range_test(plan: Plan, steps: int, folder: Path) -> UntilDivergence:
    plan.check()
    load_torch()
    import torch

    from harness import saved
    from harness.engine.loop import Diverged
    from harness.engine.preflight import preflight
    from harness.engine.world import World, choose_device

    torch.set_num_threads(plan.trainer.threads or torch.get_num_threads())
    parts, seen = plan.parts(World(choose_device(plan.trainer.device))), UntilDivergence()
    if weights := plan.config["init_from"]:
        saved.init_from(weights, parts.model)
    engine = parts.engine(folder, lambda: None, StopRequest(), range_test=seen)
    preflight(engine, {})
    folder.mkdir(parents=True, exist_ok=True)
    with suppress(BlownUp, Diverged):
        engine.fit(steps)
    return seen


def _write(seen: UntilDivergence, smooth: list[float], peak: float | str, folder: Path) -> None:
    with replacing(folder / "find_lr.csv") as file:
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
