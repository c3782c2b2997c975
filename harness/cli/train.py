"""Train, or with -m sweep."""

from __future__ import annotations

import argparse

from hydra._internal.utils import get_args_parser
from hydra.types import RunMode

from harness.checks.plan import warn_of_sweep_keys
from harness.cli import summary
from harness.cli.arguments import Parser, path, refuse_other_folder, refuse_sweeps
from harness.config.app import App
from harness.config.job import hydra_job, run_dir
from harness.run.context import RunContext
from harness.run.start import train
from harness.system.process import is_first_rank
from harness.version import VERSION


def run(arguments: list[str]) -> int:
    parser = Parser("", None)
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--run", "-r", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--package", "-p")
    parser.add_argument("--info", "-i", nargs="?", const="all")
    parser.add_argument("--hydra-help", action="store_true")
    parser.add_argument("--shell-completion", "-sc", action="store_true")
    parser.add_argument("--version", action="version", version=f"lr-harness {VERSION}")
    args = parser.with_overrides(arguments)
    app = App(vars(args))
    if args.shell_completion:
        app.hydra.shell_completion(app.name, args.overrides)
        return 0
    composed = app.compose(args.overrides)
    if args.cfg or args.info or args.hydra_help:
        return _show(app, args)
    sweeping = args.multirun or (composed.hydra.mode == RunMode.MULTIRUN and not args.run)
    refuse_other_folder(args.overrides, sweeping)
    if sweeping:
        from harness.sweeps.crew import follow, led
        from harness.sweeps.search import search
        from harness.sweeps.sweep import Sweep

        if not is_first_rank():
            return follow()
        with led() as crew:
            sweep = Sweep(app, composed, path(str(composed.hydra.sweep.dir)), args.overrides, crew)
            with sweep.reporting():
                search(sweep) if sweep.is_search else sweep.run(sweep.grid())
        return summary.close_sweep(sweep)
    refuse_sweeps(args.overrides, "add -m to sweep over them")
    folder, job = run_dir(composed), app.job(composed)
    plan = job.plan()
    warn_of_sweep_keys(args.overrides, None if composed.hydra.sweeper.get("params") else plan)
    outcome = train(plan, folder, job.launch, RunContext(job=hydra_job(app, composed)))
    return summary.close(outcome, folder)


def _show(app: App, args: argparse.Namespace) -> int:
    if args.cfg:
        app.hydra.show_cfg(app.name, args.overrides, args.cfg, args.package, args.resolve)
    elif args.info:
        app.hydra.show_info(args.info, app.name, args.overrides)
    else:
        app.hydra.hydra_help(app.name, get_args_parser(), args)
    return 0
