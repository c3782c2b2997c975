"""A `Subject` is the run that is to be tuned. It trains variants of itself, in a sweep's folder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from harness.config.plan import Plan
from harness.errors import InputError, RunError
from harness.schedules import WSD, Constant, Curve, Schedule
from harness.schedules.decays import Decay
from harness.store.folder import RunFolder
from harness.store.schema import Config
from harness.sweeps.sweep import Sweep
from harness.system.shell import short_path
from harness.tuning.settings import LONG_WARMUP, Setting


@dataclass(frozen=True, kw_only=True)
class Variant:
    """One run to train: the subject, with some changes."""

    setting: Setting
    name: str | None = None
    """Its folder. By default that is named as a sweep's job is."""
    trial_updates: int | None = None
    trainer: Mapping[str, Any] = field(default_factory=dict)
    """Changes to the `trainer` settings that are no part of the command that repeats it."""
    inspects: bool = False
    """Whether it only looks at the untrained model, with the hook `Inspection`."""
    checkpoint: Path | None = None
    """The state that it goes on from, as a branch does."""

    @property
    def labels(self) -> list[str]:
        """The `key=value` pairs that its folder is named after."""
        labels = [f"updates={self.trial_updates}", f"lr={self.setting.peak:g}"]
        if self.setting.warmup:
            labels.append(f"warmup={self.setting.warmup}")
        shape = self.setting.shape
        if shape:
            labels.append(f"shape={shape.option}{shape.cooldown or ''}")
        return labels

    def applied_to(self, config: Config) -> Config:
        """Return a run's config with the sections that make it a trial or a branch."""
        config = dict(config)
        if self.trial_updates:
            config["trial"] = {"updates": self.trial_updates}
        if self.checkpoint:
            step = int(self.checkpoint.stem.removeprefix("step-"))
            config["parent"] = {"checkpoint": str(self.checkpoint), "step": step}
        return config


class Subject(Protocol):
    """The user's run, or the smaller one that stands in for it."""

    plan: Plan
    """The run as the user described it."""
    states_warmup: bool
    states_shape: bool

    def is_pretrained(self) -> bool | None:
        """Return whether the model starts from trained weights, or None if that can't be told."""

    def fix_length(self, updates: int) -> None:
        """Replace a duration that is a time by the updates that it was measured to be."""

    def train(self, sweep: Sweep, variants: Sequence[Variant]) -> list[RunFolder]:
        """Train each variant unless it is over, and return their folders."""

    def schedule_of(self, setting: Setting) -> Schedule:
        """Return the schedule of the whole run at a setting."""

    def config_of(self, setting: Setting) -> Config | None:
        """Return the config of the whole run at a setting, if a config can describe it."""

    def command_of(self, setting: Setting) -> list[str]:
        """Return the arguments of the command that trains that run, if there is one."""


class Stopped(Exception):
    """A signal stopped a run, which has saved its state."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


def train_variants(subject: Subject, sweep: Sweep, variants: Sequence[Variant]) -> list[RunFolder]:
    """Train variants, and raise unless each has ended or has reached its `trainer.stop_at`."""
    runs = subject.train(sweep, variants)
    results = [run.result() for run in runs]
    job_signals = [result.signal for result in results if not result.over]
    signal = sweep.jobs.signals.marked_signal() or max(job_signals, default=0)
    if signal:
        raise Stopped(signal)
    for run, result in zip(runs, results, strict=True):
        if result.status == "failed":
            raise RunError(f"{short_path(run.path)} failed: {result.error}")
        if not (result.over or result.step):
            raise RunError(f"{short_path(run.path)} was not trained")
    return runs


def starting_peak(plan: Plan) -> float:
    """Return the peak rate of the user's run, which is where the search starts."""
    plan = plan.at_some_pace()
    curve = plan.scheduler().curve
    key = peak_key(plan)
    peak = _highest_rate(curve, plan.frame.clock.total) if curve.absolute else plan.frame.peak
    if peak <= 0:
        raise InputError(key, "is where the search starts, so it must be above 0")
    return peak


def peak_key(plan: Plan) -> str:
    """Return the key that sets the height of the plan's schedule."""
    if not plan.at_some_pace().scheduler().curve.absolute:
        return "optimizer.lr"
    if not hasattr(plan.schedule, "peak"):
        cause = "states its own rates and has no `peak`, so there is nothing to tune"
        raise InputError("scheduler", cause)
    return "scheduler.peak"


def takes_any_warmup(plan: Plan) -> bool:
    """Return whether the plan's schedule stays what it is under each warmup that is tried.

    Most schedules that follow a paper or another project have a beginning of their own.
    """
    schedule = plan.schedule
    if not isinstance(schedule, Decay | WSD | Constant) or schedule.interval != "step":
        return False
    try:
        replace(schedule, warmup_steps=LONG_WARMUP).curve(plan.at_some_pace().frame)
    except InputError:  # it would run into the cooldown
        return False
    return True


def _highest_rate(curve: Curve, total: int) -> float:
    return curve.peak or max(map(curve.at, range(total)))
