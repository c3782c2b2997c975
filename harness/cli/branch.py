"""Start a new run from a saved state and step, with another rate, schedule or length."""

from __future__ import annotations

import logging
from typing import Any

from harness.build import Plan
from harness.cli.arguments import Parser, app_for, path, refuse_sweeps
from harness.cli.train import in_run_dir
from harness.config.overrides import key_of, parted
from harness.errors import InputError
from harness.process import as_launched, load_torch
from harness.runs.folder import Config, RunFolder
from harness.runs.reopen import can_branch, unpaused
from harness.runs.settings import differences, shown
from harness.schedules import Frame, Plateau, Schedule
from harness.shell import command, short

log = logging.getLogger(__name__)

_JUMP = 0.1


def run(arguments: list[str]) -> int:
    parser = Parser("branch", __doc__)
    parser.add_argument("source", type=path, metavar="CHECKPOINT_OR_DIR")
    parser.add_argument("--best", action="store_true", help="from the folder's best checkpoint")
    args = parser.with_overrides(arguments)
    refuse_sweeps(args.overrides)
    load_torch()
    from harness import saved

    file, state = saved.of_a_run(args.source, args.best)
    parent = RunFolder(file.parent.parent)
    launch = parent.launch()
    app = app_for(args, launch)
    own, hydra = parted(args.overrides)
    keys = {key_of(override) for override in own}
    stored = unpaused(state["config"])
    config = app.amend(stored, own) | {"parent": {"checkpoint": str(file), "step": state["step"]}}
    inherited = [o for o in launch.get("overrides", []) if key_of(o) not in keys]
    afresh = [o for o in (*inherited, *own) if key_of(o) not in ("trainer.stop_at", "init_from")]
    _refuse_what_the_state_cannot_follow(
        stored, config, app.launch_record([*afresh, f"init_from={short(file)}"])["command"]
    )
    composed = app.compose(hydra)
    if path(str(composed.hydra.run.dir)) == parent.path:
        raise InputError("hydra.run.dir", "is the parent's folder, and a branch needs its own")
    with as_launched(launch):
        if "scheduler.warmup_steps" not in keys:
            before = Plan(stored, Plan(config).units)
            _keep_the_warmup(
                before.schedule, before.frame, stored["scheduler"], config["scheduler"]
            )
        plan = Plan(config)
        plan.check(keys)
        if plan.timetable.stop_at <= state["step"]:
            key = "trainer.duration" if plan.trainer.stop_at is None else "trainer.stop_at"
            raise InputError(key, f"must be past the checkpoint's step, {state['step']}")
        _report_the_rate(plan, state)
        record = app.launch_record([*inherited, *own], ["branch", str(file), *own])
    return in_run_dir(app, composed, plan, {**record, "choices": launch.get("choices", {})})


def _refuse_what_the_state_cannot_follow(stored: Config, config: Config, afresh: list[str]) -> None:
    optimizer = stored["optimizer"].get("_target_", "")
    for key, (old, new) in differences(stored, config).items():
        # SGD starts a momentum buffer when it first needs one. RMSprop does not.
        needs_a_buffer = key == "optimizer.momentum" and not old and "RMSprop" in optimizer
        if needs_a_buffer or not (can_branch(key) or key.startswith("parent.")):
            raise InputError(
                key,
                f"is {shown(old)} in the checkpoint, and a branch "
                f"can't make it {shown(new)}: its data "
                "position and optimizer state go on. To start from the weights alone:\n  "
                + command(*afresh),
            )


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


def _report_the_rate(plan: Plan, state: dict[str, Any]) -> None:
    scheduler = plan.scheduler()
    scheduler.load_state_dict(state["hooks"]["scheduler"])
    step, before = state["step"], state["lr"]
    after = scheduler.values(step)["lr"]
    if abs(after - before) > _JUMP * max(before, after):
        log.warning("the rate jumps from %.4g to %.4g at step %d", before, after, step)
    else:
        log.info("branching at step %d, where the rate goes from %.4g to %.4g", step, before, after)
