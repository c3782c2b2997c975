"""In a search, one of Hydra's sweeper plugins, such as Optuna's, chooses the jobs."""

from __future__ import annotations

import math
from functools import partial
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from omegaconf import DictConfig, read_write

from harness.config.app import App
from harness.config.hydra_versions import register_resolver
from harness.config.overrides import key_of, raw_overrides
from harness.config.plan import Plan
from harness.config.resolve import resolve_config
from harness.errors import InputError
from harness.monitor import Monitor
from harness.redaction import without_held_references
from harness.report.rows import objective
from harness.store.folder import RunFolder
from harness.store.origins import origin_of
from harness.sweeps.changed_data import refuse_changed_data
from harness.sweeps.hydra_sweep import HydraSweep
from harness.sweeps.jobs import Assignment, Jobs
from harness.sweeps.local_models import refuse_changed_models
from harness.sweeps.origins import copy_origin
from harness.sweeps.sweep import Sweep, SweepContext, SweepResult

_DIRECTIONS = {"min": "minimize", "max": "maximize"}


def search(hydra_sweep: HydraSweep, context: SweepContext) -> SweepResult:
    """Train the trials that the sweeper asks for, to optimize `trainer.monitor`, and report."""
    sweep = Sweep(hydra_sweep.folder, context)
    hydra = hydra_sweep.composed.hydra
    with sweep.report_on_failure():
        monitor = _check_search(hydra_sweep)
        _name_trials_as_jobs(hydra_sweep)
        if "direction" in hydra.sweeper:
            with read_write(hydra):
                hydra.sweeper.direction = _DIRECTIONS[monitor.mode]
        sweeper = Plugins.instance().instantiate_sweeper(
            config=hydra_sweep.composed,
            hydra_context=hydra_sweep.hydra_context,
            task_function=partial(_run_trial, hydra_sweep.app, sweep.jobs, monitor),
        )
        with sweep.hold_folder(), sweep.relay_signals():
            base = hydra_sweep.app.job(hydra_sweep.composed)
            refuse_changed_models(sweep.folder, [base.config])
            sweeper.sweep(raw_overrides(hydra.overrides.task))
    return sweep.finish()


def _check_search(sweep: HydraSweep) -> Monitor:
    """Refuse what would make every trial fail, and return the metric to optimize."""
    base = sweep.app.job(sweep.composed)
    searched_keys = sweep.composed.hydra.sweeper.get("params") or ()
    plan = Plan(base.config, set_by_user={*base.launch.chosen, *searched_keys})
    monitor = plan.monitor(plan.task())
    direction = _DIRECTIONS[monitor.mode]
    for override in sweep.launch.overrides:
        if key_of(override) == "hydra.sweeper.direction" and not override.endswith(direction):
            raise InputError("hydra.sweeper.direction", f"contradicts trainer.monitor, {monitor}")
    if plan.config["sweep"].get("halving"):
        raise InputError("sweep.halving", "is for a grid, and this sweeper chooses its own jobs")
    if not plan.has_validation:
        raise InputError("data.val", "is required, since a search compares evaluations")
    plan.at_some_pace().scheduler()
    refuse_changed_data(sweep.folder, {"": base.config})
    return monitor


def _name_trials_as_jobs(sweep: HydraSweep) -> None:
    """Make Hydra name each trial's folder as a grid's job would be named, and not by a number."""
    folder = sweep.folder
    typed = sweep.launch.overrides

    def job_folder(*, _root_: DictConfig) -> str:
        overrides = raw_overrides(_root_.hydra.overrides.task)
        swept = [each for each in overrides if without_held_references(each) not in typed]
        return folder.job_name(resolve_config(_root_), swept)

    register_resolver("job_folder", job_folder)
    hydra = sweep.composed.hydra
    with read_write(hydra):
        hydra.overrides.hydra.append("hydra.sweep.subdir=${job_folder:}")


def _run_trial(app: App, jobs: Jobs, monitor: Monitor, composed: DictConfig) -> float:
    """Train the trial that Hydra has composed, and return its objective."""
    hydra = HydraConfig.get()
    config = app.resolve(composed)
    run = RunFolder(Path(hydra.runtime.output_dir))
    origin = origin_of(config)
    if origin and not run.has_checkpoints():
        copy_origin(jobs.sweep, origin)
    if not run.exists():
        overrides = raw_overrides(hydra.overrides.task)
        run.create(config, app.launch(overrides, [*overrides, "--run"]))
    jobs.assign(run.path.name, Assignment(config))
    value = objective(jobs.run(run.path.name), config["sweep"]["rank_by"])
    if math.isnan(value):  # NaN would end the search, so the trial gets the worst value instead
        return math.inf if monitor.mode == "min" else -math.inf
    return value
