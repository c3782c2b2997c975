"""Train, or with -m sweep."""

from __future__ import annotations

import argparse
import os
import shutil
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from hydra._internal.utils import get_args_parser
from hydra.core.utils import run_job
from hydra.types import RunMode
from omegaconf import DictConfig, read_write

from harness.build import Plan
from harness.cli import summary
from harness.cli.arguments import Parser, app_for, path, refuse_sweeps
from harness.config.app import App
from harness.config.overrides import key_of, literal
from harness.errors import InputError
from harness.process import as_launched
from harness.runs.folder import Result, RunFolder
from harness.training import settled, train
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
    app = app_for(args)
    if args.shell_completion:
        app.hydra.shell_completion(app.name, args.overrides)
        return 0
    composed = app.compose(args.overrides)
    if args.cfg or args.info or args.hydra_help:
        return _show(app, args)
    sweeping = args.multirun or (composed.hydra.mode == RunMode.MULTIRUN and not args.run)
    own, other = ("sweep", "run") if sweeping else ("run", "sweep")
    typed = set(map(key_of, args.overrides))
    if f"hydra.{other}.dir" in typed and f"hydra.{own}.dir" not in typed:
        raise InputError(f"hydra.{other}.dir", f"has no effect on a {own}: set hydra.{own}.dir")
    if sweeping:
        from harness.cli.sweep import sweep

        return sweep(app, args.overrides, composed)
    refuse_sweeps(args.overrides, "add -m to sweep over them")
    with read_write(composed.hydra):  # so that a config may refer to it
        composed.hydra.runtime.output_dir = literal(str(path(str(composed.hydra.run.dir))))
    job = app.job(composed)
    plan = Plan(job.config)
    plan.check(job.chosen)
    return in_run_dir(app, composed, plan, job.launch)


def in_run_dir(app: App, composed: DictConfig, plan: Plan, launch: Mapping[str, Any]) -> int:
    """Train as a Hydra job, in `hydra.run.dir`."""
    folder = path(str(composed.hydra.run.dir))
    if over := settled(plan, folder, launch["overrides"]):
        return summary.close(over, folder, already=True)

    def task(_: object = None) -> Result:
        # A branch works where its parent did. For any other run that is here already.
        with as_launched(launch) if "parent" in plan.config else nullcontext():
            return train(plan, folder, launch)

    if os.environ.get("RANK", "0") != "0":
        return summary.close(task(), folder)
    with read_write(composed.hydra):
        composed.hydra.mode, composed.hydra.run.dir = RunMode.RUN, literal(str(folder))
    context, is_new = app.context(composed), not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(folder, f"can't be made: {error.strerror}") from error
    context.callbacks.on_run_start(config=composed, config_name=app.name)
    returned = run_job(task, composed, "hydra.run.dir", None, context)
    context.callbacks.on_run_end(config=composed, config_name=app.name, job_return=returned)
    # The public property prints a line of Hydra's before it raises.
    outcome = returned._return_value
    if isinstance(outcome, Result):
        return summary.close(outcome, folder)
    if is_new and not RunFolder(folder).exists():  # refused: only Hydra's own files are in it
        shutil.rmtree(folder)
    raise outcome


def _show(app: App, args: argparse.Namespace) -> int:
    if args.cfg:
        app.hydra.show_cfg(app.name, args.overrides, args.cfg, args.package, args.resolve)
    elif args.info:
        app.hydra.show_info(args.info, app.name, args.overrides)
    else:
        app.hydra.hydra_help(app.name, get_args_parser(), args)
    return 0
