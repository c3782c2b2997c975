"""Start a new run from a saved state and step, with another schedule, length, data or batch."""

from __future__ import annotations

import argparse
from dataclasses import replace
from typing import TYPE_CHECKING

from harness.checks.plan import warn_of_sweep_keys
from harness.cli import summary
from harness.cli.arguments import Parser, path, refuse_other_folder, refuse_sweeps
from harness.config.app import App
from harness.config.job import hydra_job, run_dir
from harness.config.overrides import key_of, split_hydra_overrides
from harness.errors import InputError
from harness.run.context import RunContext
from harness.run.start import train
from harness.system.process import is_first_rank, load_torch, working_in

if TYPE_CHECKING:
    from harness.run.saved import SavedCheckpoint


def run(arguments: list[str]) -> int:
    parser = Parser("branch", __doc__)
    parser.add_argument("source", type=path, metavar="CHECKPOINT_OR_DIR")
    parser.add_argument("--multirun", "-m", action="store_true", help="a branch for each of a,b,c")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--best", action="store_true", help="from the folder's best checkpoint")
    which.add_argument("--at", metavar="POINT", help="from the one at a step, or at 2ep or 50%%")
    args = parser.with_overrides(arguments)
    refuse_other_folder(args.overrides, args.multirun)
    if not args.multirun:
        refuse_sweeps(args.overrides, "add -m to sweep over them")
    load_torch()
    from harness.run.branch import checkpoint_at, plan_branch
    from harness.run.saved import SavedCheckpoint

    parent, (own, hydras) = (
        SavedCheckpoint.find(args.source, args.best),
        split_hydra_overrides(args.overrides),
    )
    parent = checkpoint_at(parent, args.at) if args.at else parent
    app = App(vars(args), parent.folder.launch())
    if args.multirun:
        return _sweep(app, parent, args)
    composed = app.compose(hydras)
    if (folder := run_dir(composed)) == parent.folder.path:
        raise InputError("hydra.run.dir", "is the parent's folder, and a branch needs its own")
    job = plan_branch(app, parent, own)
    warn_of_sweep_keys(own)
    host = RunContext(job=hydra_job(app, composed))
    return summary.close(train(job.plan(), folder, job.launch, host), folder)


def _sweep(app: App, parent: SavedCheckpoint, args: argparse.Namespace) -> int:
    from harness.run.branch import plan_branch
    from harness.sweeps.crew import follow, led
    from harness.sweeps.grid import Grid
    from harness.sweeps.sweep import Sweep

    if not is_first_rank():
        return follow()
    own, hydras = split_hydra_overrides(args.overrides)
    # The other overrides apply to the parent's config, which Hydra could not compose again.
    kept = [*hydras, *(o for o in own if key_of(o).startswith("sweep."))]
    composed = app.compose(kept)
    with led() as crew:
        sweep = Sweep(app, composed, path(str(composed.hydra.sweep.dir)), kept, crew)
        if sweep.is_search:
            raise InputError("hydra/sweeper", "branches are swept over a grid, not searched")
        sweep.launch = replace(sweep.launch, cwd=parent.folder.launch().cwd or sweep.launch.cwd)
        with sweep.reporting():
            points = app.points(own)
            jobs = [plan_branch(app, parent, point, is_swept=True) for point in points]
            with working_in(sweep.launch.cwd):
                grid = Grid.of(points, jobs, sweep.folder)
            sweep.run(grid)
    return summary.close_sweep(sweep)
