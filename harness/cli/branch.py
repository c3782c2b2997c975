"""Start a new run from a saved state and step, with another schedule, length, data or batch."""

from __future__ import annotations

import argparse
from functools import partial
from typing import TYPE_CHECKING

from harness.checks.plan import warn_of_sweep_keys
from harness.cli.arguments import Parser, absolute_path
from harness.cli.summary import summarize_run
from harness.config.app import App
from harness.config.hydra_job import hydra_job, settle_run_dir
from harness.config.overrides import (
    key_of,
    refuse_sweeps,
    refuse_wrong_folder_key,
    split_hydra_overrides,
)
from harness.errors import InputError
from harness.run.context import RunContext
from harness.run.start import train
from harness.system.process import load_torch

if TYPE_CHECKING:
    from harness.run.branch import BranchPoint
    from harness.run.saved import SavedCheckpoint


def run(arguments: list[str]) -> int:
    """Train a branch, or with -m a sweep of branches, and return the exit status."""
    parser = Parser("branch", __doc__)
    parser.add_argument("source", type=absolute_path, metavar="CHECKPOINT_OR_DIR")
    parser.add_argument("--multirun", "-m", action="store_true", help="a branch for each of a,b,c")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--best", action="store_true", help="from the folder's best checkpoint")
    which.add_argument("--at", metavar="POINT", help="from the one at a step, or at 2ep or 50%%")
    parser.add_trust_flag()
    args = parser.parse_with_overrides(arguments)
    refuse_wrong_folder_key(args.overrides, args.multirun)
    if not args.multirun:
        refuse_sweeps(args.overrides, "add -m to sweep over them")

    load_torch()
    from harness.run.branch import BranchPoint

    give_secrets = partial(App().give_secrets, overrides=args.overrides)
    point = BranchPoint(args.source, args.best, args.at, args.trust, give_secrets)
    if args.multirun:
        return _sweep(point, args)
    parent = point.find()
    app = App(vars(args), parent.folder.launch())
    return _train_one(app, parent, args.overrides)


def _train_one(app: App, parent: SavedCheckpoint, overrides: list[str]) -> int:
    from harness.run.branch import plan_branch

    run_overrides, hydra_overrides = split_hydra_overrides(overrides)
    composed = app.compose(hydra_overrides)
    folder = settle_run_dir(composed)
    if folder == parent.folder.path:
        raise InputError("hydra.run.dir", "is the parent's folder, and a branch needs its own")
    job = plan_branch(app, parent, run_overrides)
    warn_of_sweep_keys(run_overrides)
    outcome = train(job.plan(), folder, job.launch, RunContext(job=hydra_job(app, composed)))
    return summarize_run(outcome, folder)


def _sweep(point: BranchPoint, args: argparse.Namespace) -> int:
    from harness.cli.sweeping import run_and_print_sweep
    from harness.sweeps.hydra_sweep import HydraSweep, sweep_folder_of
    from harness.sweeps.parents import find_parent
    from harness.sweeps.starts import sweep_branches

    run_overrides, hydra_overrides = split_hydra_overrides(args.overrides)
    # The other overrides apply to the parent's config, which Hydra could not compose again.
    sweep_settings = [each for each in run_overrides if key_of(each).startswith("sweep.")]
    composable = [*hydra_overrides, *sweep_settings]

    # A sweep that has begun knows its parent, even if that run has gone on or is gone.
    folder = sweep_folder_of(App(vars(args), point.run.launch()).compose(composable))
    parent = find_parent(point, folder)
    parent.saved.require_trust(args.trust)
    app = App(vars(args), parent.saved.folder.launch())
    return run_and_print_sweep(
        lambda: HydraSweep.new(app, app.compose(composable), composable),
        partial(sweep_branches, parent=parent, overrides=run_overrides),
    )
