"""Plan a new run that goes on from a checkpoint."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

from harness.checks.plan import check_plan
from harness.config.app import App, Job
from harness.config.overrides import key_of
from harness.config.plan import SWEEP_DEFAULTS, Plan
from harness.errors import InputError, join_names
from harness.run.branch_data import parents_clock, settle_data
from harness.run.resume import unpaused
from harness.run.saved import SavedCheckpoint
from harness.schedules import WSD, Frame, Plateau, Schedule
from harness.store.changes import can_branch, differences
from harness.store.checkpoint import Checkpoints
from harness.store.schema import Checkpoint, Config
from harness.store.settings import format_value
from harness.system.process import working_in
from harness.system.shell import harness_command, short_path

log = logging.getLogger(__name__)

_JUMP = 0.1


def checkpoint_at(source: SavedCheckpoint, point: str) -> SavedCheckpoint:
    """The checkpoint of the same run at a point such as `50%`."""
    with working_in(source.folder.launch().cwd):
        step = parents_clock(source).steps("--at", point)
    store = Checkpoints(source.folder.checkpoints)
    if step not in store.steps():
        kept = join_names(map(str, store.steps()), 8)
        cause = f"the run has no checkpoint at step {step}, only at {kept}. See trainer.keep_at"
        raise InputError("--at", cause)
    return SavedCheckpoint.find(store.path(step))


def plan_branch(
    app: App, parent: SavedCheckpoint, overrides: Sequence[str], is_swept: bool = False
) -> Job:
    state, launch = parent.checkpoint, parent.folder.launch()
    keys, stored = set(map(key_of, overrides)), unpaused(state.config)
    # The parent's points to keep, and the sweep that it was a job of, are its own.
    fresh = {"trainer": stored["trainer"] | {"keep_at": None}, "sweep": dict(SWEEP_DEFAULTS)}
    config = app.amend(stored | fresh, overrides)
    _forget_the_other_cooldown(config["scheduler"], keys)
    config["parent"] = {"checkpoint": str(parent.file), "step": state.step}
    typed = [*(o for o in launch.overrides if key_of(o) not in keys), *overrides]
    afresh = [o for o in typed if key_of(o) not in ("trainer.stop_at", "init_from")]
    for key, (old, new) in differences(stored, config).items():
        if not can_branch(key, stored):
            raise InputError(
                key,
                f"is {format_value(old)} in the checkpoint, and a branch can't make it {format_value(new)}: its "
                "model and optimizer state go on. To start from the weights alone:\n  "
                + harness_command(
                    *app.launch([*afresh, f"init_from={short_path(parent.file)}"]).command
                ),
            )
    with working_in(launch.cwd):
        before = Plan(stored, settle_data(parent, config, keys))
        if "scheduler.warmup_steps" not in keys:
            _keep_the_warmup(
                before.schedule, before.frame, stored["scheduler"], config["scheduler"]
            )
        plan = Plan(config, set_by_user=keys)
        check_plan(plan)
        if plan.intervals.stop_at <= state.step:
            key = "trainer.duration" if plan.trainer.stop_at is None else "trainer.stop_at"
            cause = (
                f"must be past the checkpoint's step, {state.step}, and is {plan.intervals.stop_at}"
            )
            raise InputError(key, cause)
        ends = plan.units.ramp_ends(plan.trainer.duration)
        is_new = "data.batch_ramp" in keys and plan.units.ramp != before.units.ramp
        if is_new and ends and ends[-1] <= state.step:
            cause = (
                f"ends at step {ends[-1]}, and the branch begins at {state.step}. "
                "Its phases count from the start of the whole run"
            )
            raise InputError("data.batch_ramp", cause)
        _report(plan, state, is_swept)
        own = app.launch(typed, ["branch", str(parent.file), *overrides])
    chosen = sorted(key for key in keys if key.startswith("optimizer."))
    return Job(config, replace(own, choices=launch.choices, chosen=chosen))


def _forget_the_other_cooldown(scheduler: Config, typed: Collection[str]) -> None:
    """`wsd` takes a length or a start. The one that is typed replaces the parent's."""
    defaults = {"cooldown_steps": WSD.cooldown_steps, "cooldown_start": None}
    others = {key: value for key, value in defaults.items() if f"scheduler.{key}" not in typed}
    if len(others) == 1 and scheduler["_target_"] == "harness.schedules.WSD":
        scheduler |= others


def _keep_the_warmup(schedule: Schedule, frame: Frame, old: Config, new: Config) -> None:
    """A share of a longer run, or another option's default, would be a second warmup."""
    swapped = new["_target_"] != old["_target_"]
    relative = str(new.get("warmup_steps")).lower().endswith(("%", "auto"))
    if relative or (swapped and new.get("warmup_steps") is not None):
        updates, by_epoch = schedule.warmup_updates(frame), new.get("interval") == "epoch"
        new["warmup_steps"] = (
            frame.clock.epochs_begun("scheduler.interval", updates) if by_epoch else updates
        )
    if (
        isinstance(schedule, Plateau)
        and schedule.schedule
        and new.get("schedule") == old["schedule"]
    ):
        _keep_the_warmup(schedule.schedule, frame, old["schedule"], new["schedule"])


def _report(plan: Plan, state: Checkpoint, is_swept: bool) -> None:
    """Of a sweep's many branches, only a jump is worth a line."""
    scheduler = plan.scheduler()
    scheduler.load_state_dict(state.hooks["scheduler"])
    step, before = state.step, state.lr or 0
    after = scheduler.values(step)["lr"]
    if abs(after - before) > _JUMP * max(before, after):
        log.warning("the rate jumps from %.4g to %.4g at step %d", before, after, step)
    elif not is_swept:
        log.info("branching at step %d, where the rate goes from %.4g to %.4g", step, before, after)
    if plan.parent.get("new_data") and not is_swept:
        log.info(
            "the data is new, and is read from its start. The run ends at step %d",
            plan.intervals.clock.total,
        )
