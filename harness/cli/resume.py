"""Continue a run or a sweep in place. Overrides are for harmless settings and moved data."""

from __future__ import annotations

import argparse
from functools import partial

from harness.checks.plan import warn_of_sweep_keys
from harness.cli.arguments import Parser, absolute_path
from harness.cli.summary import summarize_run
from harness.config.app import App
from harness.config.overrides import key_of, refuse_sweeps, split_hydra_overrides
from harness.errors import InputError
from harness.run.resume import plan_resume
from harness.run.start import train
from harness.store.folder import RunFolder
from harness.store.sweep import SweepFolder
from harness.store.trust import (
    require_trusted_overrides,
    require_trusted_run,
    require_trusted_sweep,
)


def run(arguments: list[str]) -> int:
    """Resume whatever the folder holds, and return the exit status."""
    parser = Parser("resume", __doc__)
    parser.add_argument("folder", type=absolute_path, metavar="DIR")
    parser.add_trust_flag()
    args = parser.parse_with_overrides(arguments)
    refuse_sweeps(args.overrides)
    if SweepFolder(args.folder).exists():
        return _resume_sweep(SweepFolder(args.folder), args)
    return _resume_run(RunFolder(args.folder), args)


def _resume_run(folder: RunFolder, args: argparse.Namespace) -> int:
    overrides, hydra_overrides = split_hydra_overrides(args.overrides)
    if hydra_overrides:
        key = key_of(hydra_overrides[0])
        raise InputError(key, "has no effect: a run resumes in its own folder")
    require_trusted_run(folder, folder.config(), args.trust)
    app = App(vars(args), folder.launch())
    plan = plan_resume(app, folder, overrides)
    warn_of_sweep_keys(overrides)
    outcome = train(plan, folder.path, folder.launch())
    to_repeat = [override for override in overrides if key_of(override) != "trainer.stop_at"]
    return summarize_run(outcome, folder.path, app.loader.withhold_secrets(to_repeat))


def _resume_sweep(folder: SweepFolder, args: argparse.Namespace) -> int:
    # These are imported late, so that a single run doesn't wait for them.
    from harness.cli.sweeping import run_and_print_sweep
    from harness.cli.tune import run_and_print_tune
    from harness.sweeps.hydra_sweep import HydraSweep
    from harness.sweeps.starts import resume_sweep
    from harness.tuning.record import Record

    overrides, hydra_overrides = split_hydra_overrides(args.overrides)
    require_trusted_sweep(folder, args.trust)

    def open_sweep() -> HydraSweep:
        return HydraSweep.stored(App(vars(args), folder.launch()), folder, hydra_overrides)

    record = Record.read(folder)
    if record is None:
        return run_and_print_sweep(open_sweep, partial(resume_sweep, overrides=overrides))
    if record.is_scripted:
        raise InputError(folder.path, "was begun from a function: call harness.tune with it again")
    require_trusted_overrides(record.proxy, record.signatures, folder.path, args.trust)
    if "trainer.stop_at" not in map(key_of, overrides):
        overrides.append("trainer.stop_at=null")  # it held for one invocation
    return run_and_print_tune(
        open_sweep,
        budget=record.budget,
        proxy=record.proxy,
        trains=record.trains,
        changes=overrides,
    )
