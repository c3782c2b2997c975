"""Plan a new run that goes on from a checkpoint."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.config.app import App
from harness.config.overrides import key_of
from harness.config.plan import Plan
from harness.errors import InputError
from harness.run.checks import check_plan
from harness.run.resume import unpaused
from harness.run.saved import Saved
from harness.schedules import Frame, Plateau, Schedule
from harness.store.changes import can_branch, differences
from harness.store.schema import Checkpoint, Config, Launch
from harness.store.settings import shown
from harness.system.process import working_in
from harness.system.shell import command, short

log = logging.getLogger(__name__)

_JUMP = 0.1


def plan_branch(
    app: App, parent: Saved, overrides: Sequence[str], folder: Path
) -> tuple[Plan, Launch]:
    state, launch = parent.checkpoint, parent.folder.launch()
    keys, stored = set(map(key_of, overrides)), unpaused(state.config)
    config = app.amend(stored, overrides)
    config["parent"] = {"checkpoint": str(parent.file), "step": state.step}
    typed = [*(o for o in launch.overrides if key_of(o) not in keys), *overrides]
    afresh = [o for o in typed if key_of(o) not in ("trainer.stop_at", "init_from")]
    for key, (old, new) in differences(stored, config).items():
        if not can_branch(key, stored):
            raise InputError(
                key,
                f"is {shown(old)} in the checkpoint, and a branch can't make it {shown(new)}: its "
                "data position and optimizer state go on. To start from the weights alone:\n  "
                + command(*app.launch([*afresh, f"init_from={short(parent.file)}"]).command),
            )
    if folder == parent.folder.path:
        raise InputError("hydra.run.dir", "is the parent's folder, and a branch needs its own")
    with working_in(launch.cwd):
        if "scheduler.warmup_steps" not in keys:
            before = Plan(stored, Plan(config).units)
            _keep_the_warmup(
                before.schedule, before.frame, stored["scheduler"], config["scheduler"]
            )
        plan = Plan(config, set_by_user=keys)
        check_plan(plan)
        if plan.timetable.stop_at <= state.step:
            key = "trainer.duration" if plan.trainer.stop_at is None else "trainer.stop_at"
            raise InputError(key, f"must be past the checkpoint's step, {state.step}")
        _report_the_rate(plan, state)
        own = app.launch(typed, ["branch", str(parent.file), *overrides])
    return plan, replace(own, choices=launch.choices)


def _keep_the_warmup(schedule: Schedule, frame: Frame, old: Config, new: Config) -> None:
    """A share of a longer run, or another option's default, would be a second warmup."""
    swapped = new["_target_"] != old["_target_"]
    relative = str(new.get("warmup_steps")).lower().endswith(("%", "auto"))
    if relative or (swapped and new.get("warmup_steps") is not None):
        stride = (
            frame.clock.epoch_length("scheduler.interval") if new.get("interval") == "epoch" else 1
        )
        new["warmup_steps"] = -(-schedule.warmup_updates(frame) // stride)
    if (
        isinstance(schedule, Plateau)
        and schedule.schedule
        and new.get("schedule") == old["schedule"]
    ):
        _keep_the_warmup(schedule.schedule, frame, old["schedule"], new["schedule"])


def _report_the_rate(plan: Plan, state: Checkpoint) -> None:
    scheduler = plan.scheduler()
    scheduler.load_state_dict(state.hooks["scheduler"])
    step, before = state.step, state.lr or 0
    after = scheduler.values(step)["lr"]
    if abs(after - before) > _JUMP * max(before, after):
        log.warning("the rate jumps from %.4g to %.4g at step %d", before, after, step)
    else:
        log.info("branching at step %d, where the rate goes from %.4g to %.4g", step, before, after)
