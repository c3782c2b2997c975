"""Train one run, or with -m a sweep. This is the command when none is named."""

from __future__ import annotations

import argparse

from hydra._internal.utils import get_args_parser
from hydra.types import RunMode
from omegaconf import DictConfig

from harness.checks.plan import warn_of_sweep_keys
from harness.cli.arguments import Parser, absolute_path
from harness.cli.summary import summarize_run
from harness.config.app import App
from harness.config.hydra_job import hydra_job, settle_run_dir
from harness.config.overrides import refuse_sweeps, refuse_wrong_folder_key
from harness.run.context import RunContext
from harness.run.start import train
from harness.store.folder import RunFolder
from harness.store.sweep import SweepFolder
from harness.store.trust import require_trusted_run, require_trusted_sweep
from harness.version import VERSION


def run(arguments: list[str]) -> int:
    """Train as the arguments say, or answer one of Hydra's own flags. Return the exit status."""
    args = _parser().parse_with_overrides(arguments)
    app = App(vars(args))
    if args.shell_completion:
        app.hydra.shell_completion(app.config_name, args.overrides)
        return 0
    composed = app.compose(args.overrides)
    if args.cfg or args.info or args.hydra_help:
        _show_hydra_information(app, args)
        return 0
    experiment_sweeps = composed.hydra.mode == RunMode.MULTIRUN and not args.run
    sweeping = args.multirun or experiment_sweeps
    refuse_wrong_folder_key(args.overrides, sweeping)
    # Composed again, since an existing folder keeps the defaults that it was started with.
    composed = app.compose_for_folder(args.overrides, sweeping)
    if args.trust:
        _trust_the_folder(composed, sweeping)
    if sweeping:
        return _sweep(app, composed, args.overrides)
    return _train_one(app, composed, args.overrides)


def _parser() -> Parser:
    """These are the flags of any Hydra application. help.py has this command's `--help`."""
    parser = Parser("", None)
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--run", "-r", action="store_true")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--package", "-p")
    parser.add_argument("--info", "-i", nargs="?", const="all")
    parser.add_argument("--hydra-help", action="store_true")
    parser.add_argument("--shell-completion", "-sc", action="store_true")
    parser.add_trust_flag()
    parser.add_argument("--version", action="version", version=f"lr-harness {VERSION}")
    return parser


def _trust_the_folder(composed: DictConfig, sweeping: bool) -> None:
    """Apply `--trust` to the run or sweep folder, if it exists already.

    The config is the user's own here, but the folder may hold a pretrained model's code.
    """
    node = composed.hydra.sweep if sweeping else composed.hydra.run
    path = absolute_path(str(node.dir))
    if SweepFolder(path).exists():
        require_trusted_sweep(SweepFolder(path), trust=True)
    elif RunFolder(path).exists():
        require_trusted_run(RunFolder(path), RunFolder(path).config(), trust=True)


def _train_one(app: App, composed: DictConfig, overrides: list[str]) -> int:
    refuse_sweeps(overrides, "add -m to sweep over them")
    folder = settle_run_dir(composed)
    job = app.job(composed)
    plan = job.plan()
    # One point of a sweeping experiment inherits its `sweep` settings, which is no mistake.
    is_point_of_a_sweep = bool(composed.hydra.sweeper.get("params"))
    warn_of_sweep_keys(overrides, None if is_point_of_a_sweep else plan)
    outcome = train(plan, folder, job.launch, RunContext(job=hydra_job(app, composed)))
    return summarize_run(outcome, folder)


def _sweep(app: App, composed: DictConfig, overrides: list[str]) -> int:
    # These are imported late, so that a single run doesn't wait for them.
    from harness.cli.sweeping import run_and_print_sweep
    from harness.sweeps.hydra_sweep import HydraSweep, is_search
    from harness.sweeps.search import search
    from harness.sweeps.starts import sweep_grid

    train_jobs = search if is_search(composed) else sweep_grid
    return run_and_print_sweep(lambda: HydraSweep.new(app, composed, overrides), train_jobs)


def _show_hydra_information(app: App, args: argparse.Namespace) -> None:
    if args.cfg:
        app.hydra.show_cfg(app.config_name, args.overrides, args.cfg, args.package, args.resolve)
    elif args.info:
        app.hydra.show_info(args.info, app.config_name, args.overrides)
    else:
        app.hydra.hydra_help(app.config_name, get_args_parser(), args)
