"""Let another of Hydra's sweepers, such as Optuna's, choose the jobs."""

from __future__ import annotations

import math
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from omegaconf import DictConfig, OmegaConf, read_write

from harness.config.overrides import as_typed, key_of
from harness.config.plan import Plan
from harness.config.resolve import resolved
from harness.errors import InputError
from harness.report.rows import objective
from harness.store.folder import RunFolder
from harness.sweeps.jobs import Order
from harness.sweeps.sweep import Sweep


def search(sweep: Sweep) -> None:
    """Each job returns its objective, whose direction is that of `trainer.monitor`."""
    hydra, base = sweep.composed.hydra, sweep.app.job(sweep.composed)
    plan = Plan(
        base.config, set_by_user={*base.launch.chosen, *(hydra.sweeper.get("params") or ())}
    )
    monitor = plan.monitor(plan.task())
    direction = {"min": "minimize", "max": "maximize"}[monitor.mode]
    for override in sweep.launch.overrides:
        if key_of(override) == "hydra.sweeper.direction" and not override.endswith(direction):
            raise InputError("hydra.sweeper.direction", f"contradicts trainer.monitor, {monitor}")
    if plan.config["sweep"].get("halving"):
        raise InputError("sweep.halving", "is for a grid, and this sweeper chooses its own jobs")
    plan.scheduler()
    folder, jobs = sweep.folder, sweep.jobs()

    def job_folder(*, _root_: DictConfig) -> str:
        swept = (
            o for o in as_typed(_root_.hydra.overrides.task) if o not in sweep.launch.overrides
        )
        return folder.job_name(resolved(_root_), swept)

    def trial(task: DictConfig) -> float:
        current, config = HydraConfig.get(), resolved(task)
        run, overrides = (
            RunFolder(Path(current.runtime.output_dir)),
            as_typed(current.overrides.task),
        )
        if not run.exists():
            run.create(config, sweep.app.launch(overrides, [*overrides, "--run"]))
        jobs.give(run.path.name, Order(config))
        value = objective(jobs(task), config["sweep"]["rank_by"])
        worst = math.inf if monitor.mode == "min" else -math.inf
        return worst if math.isnan(value) else value  # NaN would end the search

    OmegaConf.register_new_resolver("job_folder", job_folder, replace=True)
    with read_write(hydra):
        hydra.overrides.hydra.append("hydra.sweep.subdir='\\${job_folder:}'")
        if "direction" in hydra.sweeper:
            hydra.sweeper.direction = direction
    sweeper = Plugins.instance().instantiate_sweeper(
        config=sweep.composed, hydra_context=sweep.context, task_function=trial
    )
    with sweep.held(), sweep.supervising(jobs):
        sweeper.sweep(as_typed(hydra.overrides.task))
