"""Train a plan in a folder. A run, a sweep's job, resume, branch and `fit` all come here."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from harness.checks.plan import check_plan
from harness.config.plan import Plan
from harness.run.compatibility import check_folder, earlier_result
from harness.run.context import RunContext
from harness.store.folder import RunFolder
from harness.store.schema import Launch, Result
from harness.system.process import load_torch, working_in

if TYPE_CHECKING:
    pass


class Outcome(NamedTuple):
    result: Result
    already: bool
    """Whether the run was over before this call."""


def train(plan: Plan, path: Path, launch: Launch, host: RunContext | None = None) -> Outcome:
    """Check everything, build the parts, and continue whatever the folder holds."""
    folder, host = RunFolder(path), host or RunContext()
    check_folder(folder, plan, launch.overrides)
    # The caller of `fit` expects a finished run's weights in its model.
    if not plan.given and (result := earlier_result(folder, plan)):
        return Outcome(result, already=True)
    with working_in(launch.cwd):
        check_plan(plan)
        if not plan.given:  # a script's process is not ours to tune
            load_torch()
        from harness.run.components import build_components
        from harness.run.lifecycle import Run

        with (
            host.job,
            build_components(plan, host.slot, host.scratch, kept=_kept(folder, plan)) as parts,
        ):
            run = Run(parts, folder, launch, host.stop, host.quiet)
            with host.stop.listening():
                fork_steps = host.fork_steps(run) if host.fork_steps else None
                return Outcome(run.train(fork_steps, host.pause), False)


def _kept(folder: RunFolder, plan: Plan) -> Path | None:
    """The `base/` of the run whose state this one will start from, if there is one."""
    if folder.has_checkpoints():
        return folder.path / "base"
    parent = plan.config.get("parent")
    return Path(parent["checkpoint"]).parent.parent / "base" if parent else None
