"""Take up a stored run's config again."""

from __future__ import annotations

from collections.abc import Sequence

from harness.config.app import App
from harness.config.plan import Plan
from harness.errors import InputError
from harness.run.compatibility import refuse_changes
from harness.store.folder import RunFolder
from harness.store.schema import Config
from harness.system.process import working_in


def unpaused(config: Config) -> Config:
    """A stored config without its `trainer.stop_at`, which held for one invocation."""
    return {**config, "trainer": {**config["trainer"], "stop_at": None}}


def config_to_resume(app: App, folder: RunFolder, overrides: Sequence[str]) -> Config:
    """The run's own config, never Hydra's copy, with its pause lifted."""
    stored = folder.config()
    if not overrides:
        return unpaused(stored)
    config = app.amend(unpaused(stored), overrides)
    refuse_changes(folder, stored, config, overrides)
    return config


def plan_resume(app: App, folder: RunFolder, overrides: Sequence[str]) -> Plan:
    launch, reached = folder.launch(), folder.result()
    plan = Plan(config_to_resume(app, folder, overrides), set_by_user=launch.chosen)
    if plan.trainer.stop_at is not None and not reached.over:
        with working_in(launch.cwd):
            if plan.intervals.stop_at < reached.step:
                cause = f"the run is past it already, at step {reached.step}"
                raise InputError("trainer.stop_at", cause)
    return plan
