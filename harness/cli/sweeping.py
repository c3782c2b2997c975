"""Every command that runs a sweep starts it here, and prints how it went."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from harness.advice.forecast.pilots import pilot_forecast_arguments, pilot_refusal
from harness.cli.summary import signal_exit_status
from harness.report.text import format_report
from harness.store.sweep import SweepFolder
from harness.sweeps.hydra_sweep import HydraSweep
from harness.sweeps.rank_queue import follow_first_rank, lead_ranks
from harness.sweeps.sweep import SweepContext, SweepResult
from harness.system.process import is_first_rank
from harness.system.shell import harness_command, short_path


def run_and_print_sweep(
    open_sweep: Callable[[], HydraSweep],
    train_jobs: Callable[[HydraSweep, SweepContext], SweepResult],
) -> int:
    """Open a sweep, train its jobs, print the report, and return the exit status.

    Only the first rank calls the two functions. The others train the jobs that it sends them, and
    are released however it ends, even by a refusal in `open_sweep`.
    """
    if not is_first_rank():
        follow_first_rank()
        return 0
    with lead_ranks() as ranks:
        sweep = open_sweep()
        context = sweep.context(
            ranks,
            show_outcome=partial(print, flush=True),
            show_report=lambda ranking: print(format_report(ranking, sweep.folder.path)),
        )
        result = train_jobs(sweep, context)
    _print_next_command(result)
    return _exit_status(result)


def _print_next_command(sweep: SweepResult) -> None:
    if any(job.status == "stopped" for job in sweep.results.values()):
        command = harness_command("resume", short_path(sweep.folder))
        print(f"Some jobs are unfinished. Go on with:\n  {command}")
        return
    forecast_arguments = pilot_forecast_arguments(SweepFolder(sweep.folder))
    if not forecast_arguments:
        return
    refusal = pilot_refusal(SweepFolder(sweep.folder))
    if refusal:
        print(f"No forecast can be made from these pilots:\n  {refusal}")
    else:
        command = harness_command(*forecast_arguments)
        print(f"Forecast other schedules from these, or find the best one, with:\n  {command}")


def _exit_status(sweep: SweepResult) -> int:
    """A job that diverged is a result, and not a failure."""
    jobs = sweep.results.values()
    job_signals = [job.signal for job in jobs if job.status == "stopped"]
    signal = sweep.signal or max(job_signals, default=0)
    if signal:
        return signal_exit_status(signal)
    return 1 if any(job.status == "failed" for job in jobs) else 0
