"""The schedule that a user states with `--schedule`, for a log that has no rates."""

from __future__ import annotations

import shlex
from collections.abc import Mapping

from harness.clock import Clock, NeedsData
from harness.config.app import App
from harness.config.overrides import key_of, normalized, refuse_sweeps
from harness.config.plan import Plan
from harness.errors import InputError
from harness.schedules import Curve

_KEYS = ("scheduler", "optimizer", "trainer.duration")


class StatedSchedule:
    """Overrides such as `scheduler=cosine optimizer.lr=1e-3`, in one text. `flags` are Hydra's."""

    def __init__(self, text: str, flags: Mapping[str, str | None]) -> None:
        self._text = text
        self._flags = flags

    def curve(self, length: int, steps_per_epoch: int | None) -> Curve:
        """Fit the schedule to a run, which is as long as its log unless the overrides say."""
        try:
            return self._curve(length, steps_per_epoch)
        except NeedsData as error:
            cause = f"{error.key}: count in updates, or give --steps-per-epoch for ep"
            raise InputError("--schedule", cause) from error
        except ValueError as error:
            raise InputError("--schedule", str(error)) from error

    def _curve(self, length: int, steps_per_epoch: int | None) -> Curve:
        overrides = normalized(shlex.split(self._text), sweeping=False)
        refuse_sweeps(overrides, "give --schedule once for each log")
        keys = set(map(key_of, overrides))
        for key in keys:
            if not key.startswith(_KEYS):
                raise InputError(key, "has no effect on a log's rates")
        if "scheduler" not in keys:
            raise InputError("scheduler", "is required, as in 'scheduler=cosine optimizer.lr=1e-3'")
        if "trainer.duration" not in keys:
            overrides.append(f"trainer.duration={length}")

        app = App(self._flags, to_run=False)
        config = app.job(app.compose(overrides)).config
        plan = Plan(config, Clock(steps_per_epoch=steps_per_epoch), keys)
        curve = plan.scheduler().curve
        if not plan.schedule.is_fixed():
            raise InputError(
                "scheduler", "plateau's rates depend on the run, so they must be logged"
            )
        if not curve.absolute and "optimizer.lr" not in keys:
            raise InputError("optimizer.lr", "is required: it is the peak that the run had")
        return curve
