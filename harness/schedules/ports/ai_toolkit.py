"""ai-toolkit's schedules, which are torch's and diffusers' under its own names, in closed form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from harness.clock import Clock, Duration
from harness.errors import InputError, check_choice, check_float, check_int, prefix_keys, suggest
from harness.schedules.base import Curve, Frame, Schedule
from harness.schedules.decays import cycle_progress, half_cosine
from harness.schedules.open_ended import Step
from harness.schedules.ports.common import steps_or_run_length
from harness.schedules.ports.diffusers import Diffusers

_PARAMS_BY_NAME = {
    "cosine": ("total_iters", "eta_min"),
    "cosine_with_restarts": ("total_iters", "T_mult", "eta_min"),
    "step": ("step_size", "gamma"),
    "constant": ("total_iters", "factor"),
    "linear": ("total_iters", "start_factor", "end_factor"),
    "constant_with_warmup": ("num_warmup_steps",),
    "polynomial": ("total_iters", "num_warmup_steps", "power", "lr_end"),
    "piecewise_constant": ("step_rules",),
}
_DEFAULT_WARMUP = 1000  # of constant_with_warmup


@dataclass(frozen=True, kw_only=True)
class AIToolkit(Schedule):
    """Reproduces ai-toolkit: `name` is its `lr_scheduler`, and `params` its `lr_scheduler_params`.

    With T for `total_steps`, by default the run's length, the names are:

    - `cosine`: half a cosine from the peak to `eta_min` at T. Past T it climbs again.
    - `cosine_with_restarts`: the same, but it restarts at T, with periods that grow by `T_mult`.
    - `step`: the rate is multiplied by `gamma` after every `step_size`.
    - `constant`: `factor` times the peak until T, and then the peak.
    - `linear`: a line from `start_factor` to `end_factor` times the peak at T. By default it
      *rises*, from a third.
    - `constant_with_warmup`, `polynomial` and `piecewise_constant`: as in `Diffusers`, except that
      the first warms up for 1000 updates by default.

    In `params`, `total_iters` stands for `total_steps`, and `num_warmup_steps` for `warmup_steps`.

    >>> curve = AIToolkit(name="linear").bind(4)
    >>> [round(curve(k), 3) for k in range(4)]
    [0.333, 0.5, 0.667, 0.833]
    """

    warmup_steps: Duration | None = None  # type: ignore[assignment]
    name: str = "cosine"
    params: Mapping[str, Any] = field(default_factory=dict)
    total_steps: Duration | None = None

    def has_own_warmup(self) -> bool:
        return "num_warmup_steps" in _PARAMS_BY_NAME[self._checked_name()]

    def warmup_length(self, clock: Clock) -> int:
        key, warmup = self._warmup_setting()
        if warmup is not None:
            return clock.steps(key, warmup)
        return _DEFAULT_WARMUP if self._checked_name() == "constant_with_warmup" else 0

    def define(self, frame: Frame) -> Curve:
        name = self._checked_name()
        self._refuse_ignored_settings(name)
        key, duration = self._aliased_setting("total_steps", self.total_steps, "total_iters")
        total = steps_or_run_length(frame, key, duration)
        with prefix_keys("params"):
            if name in ("cosine", "cosine_with_restarts"):
                return self._cosine_curve(frame.peak, total, restarts=name != "cosine")
            if name == "step":
                return self._step_curve(frame)
            if name == "constant":
                return self._constant_curve(frame.peak, total)
            if name == "linear":
                return self._linear_curve(frame.peak, total)
            return self._diffusers_curve(name, frame, total)

    def _refuse_ignored_settings(self, name: str) -> None:
        accepted = _PARAMS_BY_NAME[name]
        for key in self.params:
            if key not in accepted:
                hint = suggest(key, accepted)
                raise InputError(f"params.{key}", f"has no effect on {name}. {hint}")
        if self.total_steps is not None and "total_iters" not in accepted:
            raise InputError("total_steps", f"has no effect on {name}")

    def _cosine_curve(self, peak: float, total: int, restarts: bool) -> Curve:
        """Follow torch's CosineAnnealingLR or, with `restarts`, CosineAnnealingWarmRestarts."""
        floor = check_float("eta_min", self.params.get("eta_min", 0), 0, peak)
        period_mult = check_int("T_mult", self.params.get("T_mult", 1))

        def at(k: int) -> float:
            p = cycle_progress(k, total, period_mult) if restarts else k / total
            return floor + (peak - floor) * half_cosine(p)

        return Curve(at, peak=peak, end=total)

    def _step_curve(self, frame: Frame) -> Curve:
        """Follow torch's StepLR."""
        if "step_size" not in self.params:
            raise InputError("step_size", "step needs it: add +scheduler.params.step_size=N")
        schedule = Step(step_size=self.params["step_size"], gamma=self.params.get("gamma", 0.1))
        return schedule.define(frame)

    def _constant_curve(self, peak: float, total: int) -> Curve:
        """Follow torch's ConstantLR."""
        factor = check_float("factor", self.params.get("factor", 1), 0, 1)
        return Curve(lambda k: peak * factor if k < total else peak)

    def _linear_curve(self, peak: float, total: int) -> Curve:
        """Follow torch's LinearLR."""
        start = check_float("start_factor", self.params.get("start_factor", 1 / 3), 0, 1)
        end = check_float("end_factor", self.params.get("end_factor", 1), 0, 1)
        curve = Curve(lambda k: peak * (start + (end - start) * min(1, k / total)), end=total)
        if start < end:
            note = "ai-toolkit's linear rises. For a fall set params.start_factor and end_factor"
            return replace(curve, notes=(note,))
        return curve

    def _diffusers_curve(self, name: str, frame: Frame, total: int) -> Curve:
        schedule = Diffusers(
            name=name,
            power=self.params.get("power"),
            lr_end=self.params.get("lr_end"),
            step_rules=self.params.get("step_rules"),
        )
        # piecewise_constant would refuse a warmup, so it gets the one that `Schedule` adds.
        warmup = frame.warmup if self.has_own_warmup() else 0
        clock = replace(frame.clock, total=total)
        curve = schedule.define(replace(frame, clock=clock, warmup=warmup))

        _, stated_warmup = self._warmup_setting()
        if name == "constant_with_warmup" and stated_warmup is None:
            note = f"num_warmup_steps is not set, so it is {_DEFAULT_WARMUP}, as in ai-toolkit"
            return replace(curve, notes=(note,))
        return curve

    def _checked_name(self) -> str:
        return check_choice("name", self.name, _PARAMS_BY_NAME)

    def _warmup_setting(self) -> tuple[str, Any]:
        return self._aliased_setting("warmup_steps", self.warmup_steps, "num_warmup_steps")

    def _aliased_setting(self, key: str, value: Any, alias: str) -> tuple[str, Any]:
        """Return the key and the value of a setting that may also be given as `params[alias]`."""
        if not isinstance(self.params, Mapping):
            raise InputError("params", f"must be a mapping, not {self.params!r}")
        if alias not in self.params:
            return key, value
        if value is not None:
            raise InputError(key, f"is the same setting as params.{alias}: set only one")
        return f"params.{alias}", self.params[alias]
