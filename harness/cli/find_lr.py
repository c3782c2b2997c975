"""Raise the rate exponentially over a short run, and suggest a peak."""

from __future__ import annotations

from harness.advice.find_lr import find_lr
from harness.checks.plan import warn_of_sweep_keys
from harness.cli.arguments import Parser, path, refuse_sweeps
from harness.config.app import App
from harness.config.overrides import key_of
from harness.errors import InputError, check_float, check_int
from harness.system.process import is_first_rank
from harness.system.shell import harness_command, short_path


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
        check_float("--start", args.start, strict=True),
        check_int("--steps", args.steps, 30, 10**5),
    )
    end = check_float("--end", args.end, start, strict=True)
    if "optimizer.lr" in map(key_of, args.overrides):
        raise InputError(
            "optimizer.lr", "is what this command looks for. Set its range with --start and --end"
        )
    app = App(vars(args))
    composed = app.compose(args.overrides)
    job, folder = app.job(composed), path(str(composed.hydra.run.dir))
    warn_of_sweep_keys(args.overrides)
    key = "scheduler.peak" if job.plan().scheduler().curve.absolute else "optimizer.lr"
    peak = find_lr(job.config, start, end, steps, folder)
    if not is_first_rank():
        return 0
    print(f"The curve: {short_path(folder / 'find_lr.png')} (and .csv)")
    if isinstance(peak, str):
        print(f"No suggestion: {peak}.")
        return 1
    replaced = ("scheduler.peak", "scheduler.base_lr", "scheduler.dim")
    kept = [argument for argument in job.launch.command if key_of(argument) not in replaced]
    print(f"Suggested: {key}={peak:g}\n  {harness_command(*kept, f'{key}={peak:g}')}")
    return 0
