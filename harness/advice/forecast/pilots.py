"""Suggest the `forecast` command to run after a sweep of pilots, the short runs that it fits."""

from __future__ import annotations

from harness.config.plan import Plan
from harness.errors import InputError
from harness.store.sweep import SweepFolder
from harness.store.trust import Untrusted, require_trusted_run
from harness.system.process import working_in
from harness.system.shell import short_path


def pilot_forecast_arguments(folder: SweepFolder) -> list[str]:
    """Return the arguments of a forecast at twice the pilots' length, with their warmup.

    The list is empty unless the sweep's jobs are pilots, and one of them has finished.
    """
    finished_runs = (run for run in folder.runs() if run.result().status == "finished")
    pilot = next(finished_runs, None)
    if pilot is None or not pilot.config().get("sweep", {}).get("pilots"):
        return []
    try:
        require_trusted_run(pilot, pilot.config())
    except Untrusted:  # the user's sweep has gone on in someone else's folder
        return []
    with working_in(folder.launch().cwd):  # the config's paths are relative to it
        plan = Plan(pilot.config())
        warmup = plan.schedule.warmup_updates(plan.frame)
    return [
        "forecast",
        short_path(folder.path),
        "scheduler=cosine,linear,wsd",
        f"scheduler.warmup_steps={warmup}",
        f"trainer.duration={2 * pilot.result().total_steps}",
        "--plot",
        "forecast.png",
        "--optimize",
        "best.csv",
    ]


def pilot_refusal(folder: SweepFolder) -> str | None:
    """Return why no forecast can be made from these pilots and what to do, or None if one can."""
    # These load SciPy, which no other sweep needs.
    from harness.advice.forecast.fitting import select_points
    from harness.advice.forecast.log_options import LogOptions
    from harness.advice.forecast.refusals import check_curves
    from harness.advice.forecast.sources import read_sources

    try:
        curves = read_sources([folder.path], LogOptions())
        fitted_curves, _ = select_points([curve for curve in curves if not curve.diverged])
        check_curves(fitted_curves)
    except InputError as error:
        return str(error)
    return None
