"""Raise the rate exponentially over a short run, and give a range of peaks to start from."""

from __future__ import annotations

from harness.advice.find_lr import find_lr
from harness.advice.range_test import likely_range
from harness.checks.plan import warn_of_sweep_keys
from harness.cli.arguments import Parser, absolute_path
from harness.config.app import App
from harness.config.overrides import key_of, refuse_sweeps
from harness.errors import InputError, check_float, check_int
from harness.system.process import is_first_rank
from harness.system.shell import harness_command, short_path

MIN_STEPS = 30
MAX_STEPS = 10**5

# These set the height of a schedule that states its own rates, so the suggested peak replaces them.
_PEAK_KEYS = ("scheduler.peak", "scheduler.base_lr", "scheduler.dim")


def run(arguments: list[str]) -> int:
    """Print the test's range of peaks, and a command to search it. Return 1 if it has none."""
    parser = Parser("find-lr", __doc__)
    parser.add_argument("--start", type=float, default=1e-5, help="the first rate (%(default)s)")
    parser.add_argument("--end", type=float, default=10, help="the last rate (%(default)s)")
    parser.add_argument(
        "--steps", type=int, default=300, help="updates from one to the other (%(default)s)"
    )
    args = parser.parse_with_overrides(arguments)
    refuse_sweeps(args.overrides)
    start = check_float("--start", args.start, strict=True)
    steps = check_int("--steps", args.steps, MIN_STEPS, MAX_STEPS)
    end = check_float("--end", args.end, start, strict=True)
    if "optimizer.lr" in map(key_of, args.overrides):
        cause = "is what this command looks for. Set its range with --start and --end"
        raise InputError("optimizer.lr", cause)

    app = App(vars(args))
    composed = app.compose(args.overrides)
    job = app.job(composed)
    folder = absolute_path(str(composed.hydra.run.dir))
    warn_of_sweep_keys(args.overrides)
    states_own_rates = job.plan().at_some_pace().scheduler().curve.absolute
    peak = find_lr(job.config, start, end, steps, folder)

    if not is_first_rank():
        return 0
    print(f"The curve: {short_path(folder / 'find_lr.png')} (and .csv)")
    if isinstance(peak, str):  # the reason why there is none
        print(f"No suggestion: {peak}.")
        return 1
    key = "scheduler.peak" if states_own_rates else "optimizer.lr"
    low, high = likely_range(peak)
    others = [argument for argument in job.launch.command if key_of(argument) not in _PEAK_KEYS]
    command = harness_command("tune", *others, f"{key}={peak:g}")
    print(f"A range to start from: {key} between {low:g} and {high:g}.")
    print(f"This test can't narrow it further. To search it, and train at the best:\n  {command}")
    return 0
