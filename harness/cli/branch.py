"""Start a new run from a saved state and step, with another rate, schedule or length."""

from __future__ import annotations

from harness.cli import summary
from harness.cli.arguments import Parser, path, refuse_sweeps
from harness.config.app import App
from harness.config.job import hydra_job, run_dir
from harness.config.overrides import parted
from harness.run.checks import warn_of_sweep_keys
from harness.run.start import Host, train
from harness.system.process import load_torch


def run(arguments: list[str]) -> int:
    parser = Parser("branch", __doc__)
    parser.add_argument("source", type=path, metavar="CHECKPOINT_OR_DIR")
    parser.add_argument("--best", action="store_true", help="from the folder's best checkpoint")
    args = parser.with_overrides(arguments)
    refuse_sweeps(args.overrides)
    load_torch()
    from harness.run.branch import plan_branch
    from harness.run.saved import Saved

    parent, (own, hydras) = Saved.find(args.source, args.best), parted(args.overrides)
    app = App(vars(args), parent.folder.launch())
    composed = app.compose(hydras)
    folder = run_dir(composed)
    plan, launch = plan_branch(app, parent, own, folder)
    warn_of_sweep_keys(own)
    return summary.close(train(plan, folder, launch, Host(job=hydra_job(app, composed))), folder)
