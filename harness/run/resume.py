"""Plan to continue a stored run."""

from __future__ import annotations

from collections.abc import Sequence

from harness.config.app import App
from harness.config.plan import Plan
from harness.config.secrets import check_secrets, hide_in_config
from harness.errors import InputError
from harness.run.compatibility import refuse_changes
from harness.store.folder import RunFolder
from harness.store.schema import Config
from harness.store.trust import require_trusted_run
from harness.system.process import working_in


def plan_resume(app: App, folder: RunFolder, overrides: Sequence[str]) -> Plan:
    """Return the plan of the run in `folder`, with overrides that leave its result as it is."""
    launch = folder.launch()
    result = folder.result()
    plan = Plan(config_to_resume(app, folder, overrides), set_by_user=launch.chosen)
    if plan.trainer.stop_at is not None and not result.over:
        with working_in(launch.cwd):
            stop_at = plan.intervals.stop_at
        if stop_at < result.step:
            cause = f"the run is past it already, at step {result.step}"
            raise InputError("trainer.stop_at", cause)
    return plan


def config_to_resume(app: App, folder: RunFolder, overrides: Sequence[str]) -> Config:
    """Return the run's own config, never Hydra's copy, with these overrides and no pause."""
    stored = folder.config()
    require_trusted_run(folder, stored)
    config = hide_in_config(without_stop(stored))
    if overrides:
        config = app.amend(config, overrides)
        refuse_changes(folder, stored, config, overrides)
    if not folder.result().over:
        check_secrets(config)
    return config


def without_stop(config: Config) -> Config:
    """Return a stored config without its `trainer.stop_at`, which held for one invocation."""
    return {**config, "trainer": {**config["trainer"], "stop_at": None}}
