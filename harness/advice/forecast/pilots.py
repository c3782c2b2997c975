"""The forecast that a sweep of pilots leads to."""

from __future__ import annotations

from harness.config.plan import Plan
from harness.store.sweep import SweepFolder
from harness.system.process import working_in
from harness.system.shell import short_path


def forecast_after(folder: SweepFolder) -> list[str]:
    """The arguments of one, if the folder's jobs are pilots."""
    run = next((run for run in folder.runs() if run.result().status == "finished"), None)
    if not (run and run.config().get("sweep", {}).get("pilots")):
        return []
    with working_in(folder.launch().cwd):
        warmup = (plan := Plan(run.config())).schedule.warmup_updates(plan.frame)
    return [
        "forecast",
        short_path(folder.path),
        "scheduler=cosine,linear,wsd",
        f"scheduler.warmup_steps={warmup}",
        f"trainer.duration={2 * run.result().total_steps}",
        *("--plot", "forecast.png", "--optimize", "best.csv"),
    ]
