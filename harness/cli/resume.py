"""Continue a run or a sweep in place. Overrides are for harmless settings and moved data."""

from __future__ import annotations

from harness.checks.plan import warn_of_sweep_keys
from harness.cli import summary
from harness.cli.arguments import Parser, path, refuse_sweeps
from harness.config.app import App
from harness.config.overrides import key_of, split_hydra_overrides
from harness.errors import InputError
from harness.run.resume import plan_resume
from harness.run.start import train
from harness.store.folder import RunFolder
from harness.store.sweep import SweepFolder
from harness.system.process import is_first_rank


def run(arguments: list[str]) -> int:
    parser = Parser("resume", __doc__)
    parser.add_argument("folder", type=path, metavar="DIR")
    args = parser.with_overrides(arguments)
    refuse_sweeps(args.overrides)
    own, hydras = split_hydra_overrides(args.overrides)
    if (stored := SweepFolder(args.folder)).exists():
        from harness.sweeps.crew import follow, led
        from harness.sweeps.sweep import Sweep

        if not is_first_rank():
            return follow()
        with led() as crew:
            sweep = Sweep.reopened(App(vars(args), stored.launch()), stored, hydras, crew)
            with sweep.reporting():
                sweep.run(sweep.stored_jobs(own))
        return summary.close_sweep(sweep)
    for override in hydras:
        raise InputError(key_of(override), "has no effect: a run resumes in its own folder")
    folder = RunFolder(args.folder)
    plan = plan_resume(App(vars(args), folder.launch()), folder, own)
    warn_of_sweep_keys(own)
    again = [override for override in own if key_of(override) != "trainer.stop_at"]
    return summary.close(train(plan, folder.path, folder.launch()), folder.path, again)
