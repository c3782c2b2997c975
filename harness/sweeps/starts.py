"""A command gets a sweep's jobs in one of three ways: from a grid, a folder or a checkpoint.

Each of these functions makes the jobs, and hands them to `run_sweep`.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, cast

from omegaconf import OmegaConf

from harness.config.app import PILOT_EVAL_EVERY, Job
from harness.config.overrides import key_of
from harness.errors import InputError
from harness.run.resume import config_to_resume
from harness.store.schema import Config
from harness.sweeps.grid import Grid
from harness.sweeps.hydra_sweep import HydraSweep, is_search
from harness.sweeps.sweep import Sweep, SweepContext, SweepResult, run_sweep
from harness.system.process import working_in

if TYPE_CHECKING:
    from harness.sweeps.parents import Parent

log = logging.getLogger(__name__)


def sweep_grid(sweep: HydraSweep, context: SweepContext) -> SweepResult:
    """Train a job for each combination of the values that the overrides and the experiment list."""
    with Sweep(sweep.folder, context).report_on_failure():
        points = sweep.app.grid(sweep.composed)
        jobs = list(sweep.app.jobs(sweep.composed, points))
        grid = Grid.of(jobs, sweep.folder, points)
    if jobs[0].config["sweep"].get("pilots") and "trainer.eval_every=null" in points[0]:
        log.warning(
            "trainer.eval_every: pilots are run for their curves, so null is %s", PILOT_EVAL_EVERY
        )
    return run_sweep(grid, sweep.folder.path, context)


def resume_sweep(sweep: HydraSweep, context: SweepContext, overrides: Sequence[str]) -> SweepResult:
    """Continue every job in the sweep's folder, with overrides of harmless settings."""
    latest_settings = _latest_sweep_settings(sweep, overrides)
    jobs = {}
    with Sweep(sweep.folder, context).report_on_failure():
        for run in sweep.folder.runs():
            config = config_to_resume(sweep.app, run, overrides)
            config["sweep"] = config["sweep"] | latest_settings
            jobs[run.path.name] = Job(config, run.launch())
    return run_sweep(Grid(jobs), sweep.folder.path, context)


def _latest_sweep_settings(sweep: HydraSweep, overrides: Sequence[str]) -> Config:
    """Return how the last start ranked and pruned. A job's config has that of its first start."""
    if not sweep.launch.overrides:
        return {}
    section = cast(Config, OmegaConf.to_container(sweep.composed.sweep))
    typed_keys = set(map(key_of, overrides))
    settings: Config = {}
    for key in ("halving", "rank_by", "tune"):
        if key in section and f"sweep.{key}" not in typed_keys:
            settings[key] = section[key]
    return settings


def sweep_branches(
    sweep: HydraSweep, context: SweepContext, parent: Parent, overrides: Sequence[str]
) -> SweepResult:
    """Train a branch of `parent` for each combination of the values that the overrides list."""
    from harness.run.branch import plan_branch

    if is_search(sweep.composed):
        raise InputError("hydra/sweeper", "branches are swept over a grid, not searched")
    # The branches work where the parent did, since its modules and files are there.
    cwd = parent.saved.folder.launch().cwd or context.launch.cwd
    context = replace(context, launch=replace(context.launch, cwd=cwd))
    with Sweep(sweep.folder, context).report_on_failure():
        points = sweep.app.points(overrides)
        jobs = []
        for point in points:
            jobs.append(parent.adopt(plan_branch(sweep.app, parent.saved, point, is_swept=True)))
        with working_in(cwd):
            grid = Grid.of(jobs, sweep.folder, points)
    return run_sweep(grid, sweep.folder.path, context)
