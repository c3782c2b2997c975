"""Plan a new run that goes on from a checkpoint."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.checks.plan import check_plan
from harness.config.app import App, Job
from harness.config.extra_optimizers import extra_plans
from harness.config.overrides import key_of
from harness.config.plan import Plan
from harness.config.sections import SWEEP_DEFAULTS
from harness.errors import InputError, join_names
from harness.run.branch_data import inherit_data, parents_clock
from harness.run.resume import without_stop
from harness.run.saved import SavedCheckpoint
from harness.schedules import WSD, Frame, Plateau, Schedule
from harness.store.changes import can_branch, differences
from harness.store.checkpoint import Checkpoints
from harness.store.folder import RunFolder
from harness.store.schema import Checkpoint, Config
from harness.store.settings import format_value
from harness.system.process import working_in
from harness.system.shell import harness_command, short_path

log = logging.getLogger(__name__)

_NOTABLE_JUMP = 0.1
"""A change of the rate by more than this share, where a branch begins, gets a warning."""
_MOST_STEPS_SHOWN = 8


@dataclass(frozen=True)
class BranchPoint:
    """What the user has pointed at to branch from."""

    source: Path
    """A checkpoint, a run's folder, or the `checkpoints/` in one."""
    best: bool = False
    at: str | None = None
    trust: bool = False
    """Whether to run the code that the run names, if it is someone else's."""
    give_secrets: Callable[[Config], Config] = dict
    """This puts the secrets back into the run's config, since `at` may need its data."""

    @property
    def arguments(self) -> list[str]:
        """The point as it is typed."""
        arguments = [str(self.source)]
        if self.best:
            arguments.append("--best")
        if self.at:
            arguments.append(f"--at={self.at}")
        return arguments

    @property
    def run(self) -> RunFolder:
        """The folder of the run, which may be gone."""
        for folder in (self.source, self.source.parent):
            if folder.name == "checkpoints":
                return RunFolder(folder.parent)
        return RunFolder(self.source)

    def find(self) -> SavedCheckpoint:
        """Return the checkpoint that the point stands for today."""
        saved = SavedCheckpoint.find(self.source, self.best)
        saved.require_trust(self.trust)
        if self.at:
            config = self.give_secrets(saved.checkpoint.config)
            saved = checkpoint_at(saved.with_config(config), self.at)
            saved.require_trust(self.trust)
        return saved


def checkpoint_at(saved: SavedCheckpoint, point: str) -> SavedCheckpoint:
    """Return the checkpoint of the same run at a point such as `50%`."""
    with working_in(saved.folder.launch().cwd):
        step = parents_clock(saved).steps("--at", point)
    checkpoints = Checkpoints(saved.folder.checkpoints)
    if step not in checkpoints.steps():
        available = join_names(map(str, checkpoints.steps()), _MOST_STEPS_SHOWN)
        raise InputError(
            "--at",
            f"the run has no checkpoint at step {step}, only at {available}. See trainer.keep_at",
        )
    return SavedCheckpoint.find(checkpoints.path(step))


def plan_branch(
    app: App, parent: SavedCheckpoint, overrides: Sequence[str], is_swept: bool = False
) -> Job:
    """Return the config and the launch of a run that continues `parent` under `overrides`.

    `is_swept` says that it is one of a sweep's many branches, for which less is logged.
    """
    parent.require_trust()
    parent = parent.with_config(app.give_secrets(parent.checkpoint.config, overrides))
    state = parent.checkpoint
    parent_launch = parent.folder.launch()
    typed_keys = {key_of(override) for override in overrides}
    inherited = [o for o in parent_launch.overrides if key_of(o) not in typed_keys]
    all_overrides = [*inherited, *overrides]

    parent_config = without_stop(state.config)
    config = app.amend(_without_parents_own_keys(parent_config), overrides)
    _drop_the_other_cooldown_key(config["scheduler"], typed_keys)
    config["parent"] = {"checkpoint": str(parent.file), "step": state.step}
    _refuse_changes_of_the_state(app, parent, config, all_overrides)

    with working_in(parent_launch.cwd):
        parent_plan = Plan(parent_config, inherit_data(parent, config, typed_keys))
        if "scheduler.warmup_steps" not in typed_keys:
            _keep_the_warmup(
                parent_plan.schedule,
                parent_plan.frame,
                parent_config["scheduler"],
                config["scheduler"],
            )
        _keep_further_optimizers_on_course(parent_plan, config, typed_keys)
        plan = Plan(config, set_by_user=typed_keys)
        check_plan(plan)
        _refuse_an_end_in_the_past(plan)
        if "data.batch_ramp" in typed_keys and plan.units.ramp != parent_plan.units.ramp:
            _refuse_a_ramp_in_the_past(plan)
        _log_the_start(plan, state, is_swept)
        launch = app.launch(all_overrides, ["branch", str(parent.file), *overrides])

    chosen = sorted(key for key in typed_keys if key.startswith(("optimizer.", "optimizers.")))
    return Job(config, replace(launch, choices=parent_launch.choices, chosen=chosen))


def _without_parents_own_keys(config: Config) -> Config:
    """A branch inherits neither its parent's points to keep nor the sweep that it was a job of."""
    trainer = config["trainer"] | {"keep_at": None}
    return config | {"trainer": trainer, "sweep": dict(SWEEP_DEFAULTS)}


def _drop_the_other_cooldown_key(scheduler: Config, typed_keys: Collection[str]) -> None:
    """`wsd` takes a cooldown's length or its start. The one that is typed replaces the parent's."""
    if scheduler["_target_"] != "harness.schedules.WSD":
        return
    has_length = "scheduler.cooldown_steps" in typed_keys
    has_start = "scheduler.cooldown_start" in typed_keys
    if has_length and not has_start:
        scheduler["cooldown_start"] = None
    elif has_start and not has_length:
        scheduler["cooldown_steps"] = WSD.cooldown_steps


def _refuse_changes_of_the_state(
    app: App, parent: SavedCheckpoint, config: Config, all_overrides: Sequence[str]
) -> None:
    """Refuse a setting that the saved model and optimizer would not fit, and offer `init_from`."""
    stored = parent.checkpoint.config
    for key, (old, new) in differences(stored, config).items():
        if can_branch(key, stored):
            continue
        overrides = [o for o in all_overrides if key_of(o) not in ("trainer.stop_at", "init_from")]
        overrides.append(f"init_from={short_path(parent.file)}")
        command = harness_command(*app.launch(overrides).command)
        raise InputError(
            key,
            f"is {format_value(old)} in the checkpoint, and a branch can't make it "
            f"{format_value(new)}: its model and optimizer state go on. To start from the weights "
            f"alone:\n  {command}",
        )


def _keep_the_warmup(schedule: Schedule, frame: Frame, old: Config, new: Config) -> None:
    """Write the parent's warmup into the `new` section, as a count.

    A share of a longer run, or another option's default, would give a second warmup.
    """
    warmup = new.get("warmup_steps")
    is_relative = str(warmup).lower().endswith(("%", "auto"))
    is_other_default = new["_target_"] != old["_target_"] and warmup is not None
    if is_relative or is_other_default:
        updates = schedule.warmup_updates(frame)
        if new.get("interval") == "epoch":
            new["warmup_steps"] = frame.clock.epochs_begun("scheduler.interval", updates)
        else:
            new["warmup_steps"] = updates

    inner = schedule.schedule if isinstance(schedule, Plateau) else None
    if inner and new.get("schedule") == old["schedule"]:
        _keep_the_warmup(inner, frame, old["schedule"], new["schedule"])


def _keep_further_optimizers_on_course(
    parent: Plan, config: Config, typed_keys: Collection[str]
) -> None:
    """Write each one's start and warmup as counts, since a share of a longer run comes later."""
    for extra in extra_plans(parent):
        entry = config["optimizers"][extra.name]
        if f"{extra.key}.start" not in typed_keys and str(entry.get("start")).endswith("%"):
            entry["start"] = extra.scheduler().start
        if f"{extra.key}.scheduler.warmup_steps" not in typed_keys:
            old = extra.plan.config["scheduler"]
            _keep_the_warmup(extra.plan.schedule, extra.plan.frame, old, entry["scheduler"])


def _refuse_an_end_in_the_past(plan: Plan) -> None:
    stop_at = plan.intervals.stop_at
    if stop_at <= plan.branch_step:
        key = "trainer.duration" if plan.trainer.stop_at is None else "trainer.stop_at"
        cause = f"must be past the checkpoint's step, {plan.branch_step}, and is {stop_at}"
        raise InputError(key, cause)


def _refuse_a_ramp_in_the_past(plan: Plan) -> None:
    phase_ends = plan.units.ramp_ends(plan.trainer.length)
    if phase_ends and phase_ends[-1] <= plan.branch_step:
        raise InputError(
            "data.batch_ramp",
            f"ends at step {phase_ends[-1]}, and the branch begins at {plan.branch_step}. "
            "Its phases count from the start of the whole run",
        )


def _log_the_start(plan: Plan, state: Checkpoint, is_swept: bool) -> None:
    """Say how the rate goes on. Of a sweep's many branches, only a jump is worth a line."""
    scheduler = plan.scheduler()
    scheduler.load_state_dict(state.hooks["scheduler"])
    step = state.step
    before = state.lr or 0
    after = scheduler.values(step)["lr"]
    if abs(after - before) > _NOTABLE_JUMP * max(before, after):
        log.warning("the rate jumps from %.4g to %.4g at step %d", before, after, step)
    elif not is_swept:
        log.info("branching at step %d, where the rate goes from %.4g to %.4g", step, before, after)
    if plan.parent.get("new_data") and not is_swept:
        total = plan.intervals.clock.total
        log.info("the data is new, and is read from its start. The run ends at step %d", total)
