"""Continue a run or a sweep in place. Overrides are for harmless settings and moved data."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from harness.build import Plan
from harness.cli import summary
from harness.cli.arguments import Parser, app_for, path, refuse_sweeps
from harness.config.app import App
from harness.config.overrides import key_of, parted
from harness.errors import InputError
from harness.process import as_launched
from harness.runs.folder import Config, RunFolder
from harness.runs.reopen import refuse_changes, unpaused
from harness.sweeps.folder import SweepFolder
from harness.training import settled, train


def run(arguments: list[str]) -> int:
    parser = Parser("resume", __doc__)
    parser.add_argument("folder", type=path, metavar="DIR")
    args = parser.with_overrides(arguments)
    refuse_sweeps(args.overrides)
    if launch := SweepFolder(args.folder).launch():
        return _resume_sweep(args, launch)
    for override in parted(args.overrides)[1]:
        raise InputError(key_of(override), "has no effect: a run resumes in its own folder")
    launch = RunFolder(args.folder).launch()
    config = _continued(app_for(args, launch), args.folder, args.overrides)
    with as_launched(launch):
        plan = Plan(config)
        over = settled(plan, args.folder, args.overrides)
        if not over:
            plan.check(launch.get("chosen", ()))
            reached = RunFolder(args.folder).result().step
            if plan.trainer.stop_at is not None and plan.timetable.stop_at < reached:
                raise InputError(
                    "trainer.stop_at", f"the run is past it already, at step {reached}"
                )
        result = over or train(plan, args.folder, launch)
    again = [override for override in args.overrides if key_of(override) != "trainer.stop_at"]
    return summary.close(result, args.folder, again, already=bool(over))


def _continued(app: App, folder: Path, overrides: list[str]) -> Config:
    """The run's own config, never Hydra's copy, with its pause lifted."""
    stored = RunFolder(folder).config()
    config = unpaused(stored)
    if overrides:
        config = app.amend(config, overrides)
        refuse_changes(RunFolder(folder), stored, config, overrides)
    return config


def _resume_sweep(args: argparse.Namespace, launch: dict[str, Any]) -> int:
    from harness.cli.sweep import reported
    from harness.sweeps.launch import Sweep

    app, folder = app_for(args, launch), SweepFolder(args.folder)
    rest, hydra = parted(args.overrides)
    configs = {run.path.name: _continued(app, run.path, rest) for run in folder.runs()}
    replaced = tuple(key_of(override).replace("/", ".") for override in hydra)
    kept = [o for o in launch["overrides"] if not key_of(o).replace("/", ".").startswith(replaced)]
    with as_launched(launch):
        sweep = Sweep(app, app.compose([*kept, *hydra]), folder)

    def work() -> None:
        with as_launched(launch):
            sweep.resume(configs, launch)

    return reported(sweep, work)
