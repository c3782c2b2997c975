"""Train a plan in a folder. A run, a sweep's job, resume, branch and `fit` all come here."""

from __future__ import annotations

import time
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from harness.checks.plan import check_plan
from harness.config.plan import Plan
from harness.run.compatibility import check_folder, earlier_result
from harness.run.context import RunContext
from harness.run.trackers import complete_trackers
from harness.store.folder import RunFolder
from harness.store.origins import OriginCopy, origin_of
from harness.store.schema import Launch, Result
from harness.store.trust import require_trusted_base
from harness.system.process import load_torch, redacting_logs, working_in


class Outcome(NamedTuple):
    """How a call of `train` ended."""

    result: Result
    was_over: bool
    """Whether the run was over before this call."""


def train(plan: Plan, path: Path, launch: Launch, context: RunContext | None = None) -> Outcome:
    """Check the plan and the folder, build the run, and continue whatever the folder holds."""
    folder = RunFolder(path)
    context = context or RunContext()
    began = time.perf_counter()
    plan = _with_stored_pace(plan, folder)
    check_folder(folder, plan, launch.overrides)
    # The caller of `fit` expects a finished run's weights in its model, so that run is built too.
    result = None if plan.objects else earlier_result(folder, plan)
    if result:
        _check_data_of_finished_run(folder, plan, launch)
        with working_in(launch.cwd):
            complete_trackers(plan, folder, result)
        return Outcome(result, was_over=True)

    plan = _from_sweeps_copy(plan, folder)
    base_folder = _base_folder(folder, plan)
    if base_folder:
        require_trusted_base(RunFolder(base_folder.parent), plan.config)
    with working_in(launch.cwd), ExitStack() as cleanup:
        check_plan(plan)
        if not plan.objects:  # a script's process is not ours to tune
            load_torch()
        from harness.run.components import build_components
        from harness.run.data import history_of_run
        from harness.run.lifecycle import Run
        from harness.run.pace import Interrupted, measure_and_store_pace
        from harness.run.record import recorded_findings

        cleanup.enter_context(context.job)
        cleanup.enter_context(redacting_logs())
        if plan.trainer.needs_pace:
            try:
                plan = measure_and_store_pace(plan, folder, launch, context, began)
            except Interrupted as interruption:
                return Outcome(Result(status="stopped", signal=interruption.signal), False)

        with build_components(
            plan,
            context.slot,
            context.scratch,
            base_folder=base_folder,
            recorded=recorded_findings(folder, plan),
            history=history_of_run(folder, plan),
        ) as components:
            run = Run(components, folder, launch, context)
            with context.stop.listening():
                return Outcome(run.train(), was_over=False)


def _from_sweeps_copy(plan: Plan, folder: RunFolder) -> Plan:
    """A sweep's job takes its first weights from the sweep's copy, however it is started."""
    origin = origin_of(plan.config)
    copy = OriginCopy(folder.path.parent, origin).file if origin else None
    return plan.starting_from(copy) if copy else plan


def _check_data_of_finished_run(folder: RunFolder, plan: Plan, launch: Launch) -> None:
    """Its scores are only handed back if they are scores of this data."""
    load_torch()
    from harness.run.data import check_data_of_stored_run

    with working_in(launch.cwd):
        check_data_of_stored_run(folder, plan)


def _with_stored_pace(plan: Plan, folder: RunFolder) -> Plan:
    """Give a run that is started again the pace that it measured the first time."""
    if not plan.trainer.needs_pace or folder.is_blank():
        return plan
    stored = folder.config()["trainer"].get("seconds_per_update")
    return plan.with_pace(stored) if stored else plan


def _base_folder(folder: RunFolder, plan: Plan) -> Path | None:
    """Return the `base/` of the run whose state this one starts from: itself, or its parent."""
    if folder.has_checkpoints():
        return folder.path / "base"
    if plan.parent:
        return plan.parent_checkpoint.parent.parent / "base"
    return None
