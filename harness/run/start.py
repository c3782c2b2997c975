"""Train a plan in a folder. A run, a sweep's job, resume, branch and `fit` all come here."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from harness.config.plan import Plan
from harness.run.checks import check_plan
from harness.run.reopen import check_folder, earlier_result
from harness.store.folder import RunFolder
from harness.store.schema import Launch, Result
from harness.system.process import load_torch, working_in
from harness.system.signals import StopRequest

if TYPE_CHECKING:
    from harness.run.lifecycle import Run


class Pause(NamedTuple):
    """A stop that, unlike `trainer.stop_at`, is no setting of the run's."""

    step: int
    is_scored: bool
    """Whether to evaluate there, into rounds.csv. No hook hears of it, and it is never the best."""


@dataclass(frozen=True, kw_only=True)
class Host:
    """What the caller provides around a run. None of it changes the result."""

    stop: StopRequest = field(default_factory=StopRequest)
    job: AbstractContextManager[object] = field(default_factory=nullcontext)
    """Entered once the plan and the folder have passed their checks."""
    slot: int = 0
    """Which of the machine's devices to take."""
    scratch: Path | None = None
    """Where the jobs of a sweep share decoded data."""
    quiet: bool = False
    """Whether to leave out the progress bar."""
    waypoints: Callable[[Run], Generator[int, None, None]] | None = None
    """Yields steps to train up to first, and may advance the run by other means in between."""
    pause: Pause | None = None


class Outcome(NamedTuple):
    result: Result
    already: bool
    """Whether the run was over before this call."""


def train(plan: Plan, path: Path, launch: Launch, host: Host | None = None) -> Outcome:
    """Check everything, build the parts, and continue whatever the folder holds."""
    folder, host = RunFolder(path), host or Host()
    check_folder(folder, plan, launch.overrides)
    # The caller of `fit` expects a finished run's weights in its model.
    if not plan.given and (result := earlier_result(folder, plan)):
        return Outcome(result, already=True)
    with working_in(launch.cwd):
        check_plan(plan)
        if not plan.given:  # a script's process is not ours to tune
            load_torch()
        from harness.run.lifecycle import Run
        from harness.run.parts import assembled

        with host.job, assembled(plan, host.slot, host.scratch, kept=_kept(folder, plan)) as parts:
            run = Run(parts, folder, launch, host.stop, host.quiet)
            with host.stop.listening():
                waypoints = host.waypoints(run) if host.waypoints else None
                return Outcome(run.train(waypoints, host.pause), False)


def _kept(folder: RunFolder, plan: Plan) -> Path | None:
    """The `base/` of the run whose state this one will start from, if there is one."""
    if folder.has_checkpoints():
        return folder.path / "base"
    parent = plan.config.get("parent")
    return Path(parent["checkpoint"]).parent.parent / "base" if parent else None
