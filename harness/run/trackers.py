"""Send the trackers what they lack of a run that is over, without building the run."""

from __future__ import annotations

import logging

from harness.config.instantiate import instantiate_as
from harness.config.plan import Plan
from harness.config.secrets import reveal_secrets
from harness.errors import InputError
from harness.hooks.mlflow import MLflow
from harness.hooks.tracker import TrackedRun, Tracker
from harness.hooks.wandb import WandB
from harness.store.folder import RunFolder
from harness.store.schema import Result
from harness.store.secrets import withhold_secrets
from harness.system.process import is_first_rank, redacting_logs

log = logging.getLogger(__name__)

_TRACKERS: dict[str, type[Tracker]] = {"harness.hooks.MLflow": MLflow, "harness.hooks.WandB": WandB}


def complete_trackers(plan: Plan, folder: RunFolder, result: Result) -> None:
    """Bring up to date each of the plan's trackers that missed some of the run, or all of it."""
    if not is_first_rank():
        return
    for name, section in plan.config["hooks"].items():
        tracker_class = _TRACKERS.get((section or {}).get("_target_", ""))
        if tracker_class is None or not tracker_class.lacks_rows(folder.path, result):
            continue
        try:
            with_secrets = reveal_secrets(plan.config, "hooks")[name]
            tracker = instantiate_as(Tracker, with_secrets, f"hooks.{name}")
        except InputError as error:  # the run's result stands without it
            log.warning("%s. The tracker still lacks some of this run", error)
            continue
        with redacting_logs():
            run = TrackedRun(folder.path.absolute(), withhold_secrets(plan.config), result.step)
            tracker.send_the_rest(run, result)
