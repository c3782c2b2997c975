"""Choose the peak rate of the run that the overrides describe, and with what is left of the budget
its shape and its warmup. Then train it. `optimizer.lr` is where the search starts."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

from harness.cli.arguments import Parser
from harness.cli.summary import metrics_line, signal_exit_status
from harness.config.app import App
from harness.config.overrides import normalized, refuse_sweeps, refuse_wrong_folder_key
from harness.store.schema import Result
from harness.store.trust import require_trusted_sweep
from harness.sweeps.hydra_sweep import HydraSweep
from harness.sweeps.rank_queue import follow_first_rank, lead_ranks
from harness.system.process import is_first_rank
from harness.system.shell import harness_command, short_path
from harness.tuning.final import FINAL
from harness.tuning.from_config import tune_config
from harness.tuning.outcome import TuneResult
from harness.tuning.subject import Stopped
from harness.tuning.tune import CHOICE_FILE, PICTURE_FILE

_LINE_WIDTH = 100


def run(arguments: list[str]) -> int:
    """Tune and train, and return the exit status."""
    parser = Parser("tune", __doc__)
    parser.add_argument(
        "--budget",
        type=float,
        default=1,
        help="the most that the search may cost, as a multiple of the run (%(default)s)",
    )
    parser.add_argument(
        "--proxy",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="search on a smaller model, such as model.width=64. It may be repeated",
    )
    parser.add_argument("--no-train", action="store_true", help="choose, and don't train")
    parser.add_trust_flag()
    args = parser.parse_with_overrides(arguments)
    proxy = normalized(args.proxy, sweeping=False)
    refuse_sweeps([*args.overrides, *proxy])
    refuse_wrong_folder_key(args.overrides, sweeping=True)

    def open_sweep() -> HydraSweep:
        app = App(vars(args))
        composed = app.compose_for_folder(args.overrides, sweeping=True)
        sweep = HydraSweep.new(app, composed, args.overrides)
        if args.trust:  # the config is the user's own, but a model's code may lie in the folder
            require_trusted_sweep(sweep.folder, trust=True)
        return sweep

    return run_and_print_tune(open_sweep, budget=args.budget, proxy=proxy, trains=not args.no_train)


def run_and_print_tune(
    open_sweep: Callable[[], HydraSweep],
    *,
    budget: float,
    proxy: Sequence[str],
    trains: bool,
    changes: Sequence[str] = (),
) -> int:
    """Open a sweep, tune in it, print the outcome, and return the exit status.

    As in any sweep, the first rank decides, and the others train the jobs that it sends them.
    """
    if not is_first_rank():
        follow_first_rank()
        return 0
    with lead_ranks() as ranks:
        sweep = open_sweep()
        try:
            result = tune_config(
                sweep, ranks, budget=budget, proxy=proxy, trains=trains, changes=changes
            )
        except Stopped as stop:
            command = harness_command("resume", short_path(sweep.folder.path))
            print(f"Stopped by a signal. Go on with:\n  {command}")
            return signal_exit_status(stop.signal)
    _print_result(result)
    return 1 if result.final and result.final.status == "diverged" else 0


def _print_result(result: TuneResult) -> None:
    chosen = [f"peak {result.peak:g}"]
    if result.warmup:
        chosen.append(f"{result.warmup} warmup")
    if result.shape:
        chosen.append(result.shape)
    print(f"\nChosen: {', '.join(chosen)}. The search cost {result.cost:.0%} of the run.")
    print(textwrap.fill(" ".join(result.notes), _LINE_WIDTH, break_on_hyphens=False))

    where = short_path(result.folder)
    rows = _final_rows(result.final, result.folder) if result.final else {}
    rows["folder"] = f"{where}  ({PICTURE_FILE}, report.html, {CHOICE_FILE})"
    rows["repeat" if result.final else "train"] = result.command or ""
    for label, text in rows.items():
        if text:
            print(f"  {label:7}  {text}")


def _final_rows(final: Result, folder: Path) -> dict[str, str]:
    if final.status == "diverged":
        return {"final": f"diverged: {final.error}"}
    if final.status == "stopped":
        return {
            "final": f"paused at step {final.step:,} of {final.total_steps:,}",
            "resume": harness_command("resume", short_path(folder)),
        }
    return {
        "final": metrics_line(final.metrics),
        "test": metrics_line(final.test or {}),
        "model": f"harness.load_model({short_path(folder / FINAL)!r})",
    }
