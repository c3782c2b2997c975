"""ai-toolkit's names for torch's scheduler classes, in closed form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from harness.clock import Clock, Duration
from harness.errors import InputError, check_choice, check_float, check_int, prefix_keys, suggest
from harness.schedules.base import Curve, Frame, Schedule
from harness.schedules.decays import cycle_progress, half_cosine
from harness.schedules.open_ended import Step
from harness.schedules.ports.common import horizon
from harness.schedules.ports.diffusers import Diffusers

_PARAMS_READ = {
    "cosine": ("total_iters", "eta_min"),
    "cosine_with_restarts": ("total_iters", "T_mult", "eta_min"),
    "step": ("step_size", "gamma"),
    "constant": ("total_iters", "factor"),
    "linear": ("total_iters", "start_factor", "end_factor"),
    "constant_with_warmup": ("num_warmup_steps",),
    "polynomial": ("total_iters", "num_warmup_steps", "power", "lr_end"),
    "piecewise_constant": ("step_rules",),
}
_DEFAULT_WARMUP = 1000


@dataclass(frozen=True, kw_only=True)
class AIToolkit(Schedule):
    """`name` and `params` are ai-toolkit's `lr_scheduler` and `lr_scheduler_params`."""

    warmup_steps: Duration | None = None  # type: ignore[assignment]
    name: str = "cosine"
    params: Mapping[str, Any] = field(default_factory=dict)
    total_steps: Duration | None = None

    def has_own_warmup(self) -> bool:
        return "num_warmup_steps" in _PARAMS_READ[self._name()]

    def warmup_length(self, clock: Clock) -> int:
        key, value = self._either("warmup_steps", "num_warmup_steps")
        if value is None:
            return _DEFAULT_WARMUP if self._name() == "constant_with_warmup" else 0
        return clock.steps(key, value)

    def define(self, frame: Frame) -> Curve:
        name = self._name()
        for key in self.params:
            if key not in _PARAMS_READ[name]:
                hint = suggest(key, _PARAMS_READ[name])
                raise InputError(f"params.{key}", f"has no effect on {name}. {hint}")
        if self.total_steps is not None and "total_iters" not in _PARAMS_READ[name]:
            raise InputError("total_steps", f"has no effect on {name}")
        total = horizon(frame, *self._either("total_steps", "total_iters"))
        with prefix_keys("params"):
            if name in ("constant_with_warmup", "polynomial", "piecewise_constant"):
                return self._from_diffusers(name, frame, total)
            return self._from_torch(name, frame, total)

    def _from_torch(self, name: str, frame: Frame, total: int) -> Curve:
        peak, get = frame.peak, self.params.get
        if name == "step":
            if "step_size" not in self.params:
                raise InputError("step_size", "step needs it: add +scheduler.params.step_size=N")
            return Step(step_size=self.params["step_size"], gamma=get("gamma", 0.1)).define(frame)
        if name == "constant":
            factor = check_float("factor", get("factor", 1), 0, 1)
            return Curve(lambda k: peak * factor if k < total else peak)
        if name == "linear":
            start = check_float("start_factor", get("start_factor", 1 / 3), 0, 1)
            end = check_float("end_factor", get("end_factor", 1), 0, 1)
            note = "ai-toolkit's linear rises. For a fall set params.start_factor and end_factor"
            return Curve(
                lambda k: peak * (start + (end - start) * min(1, k / total)),
                end=total,
                notes=(note,) if start < end else (),
            )
        floor = check_float("eta_min", get("eta_min", 0), 0, peak)
        mult = check_int("T_mult", get("T_mult", 1))

        def at(k: int) -> float:
            p = k / total if name == "cosine" else cycle_progress(k, total, mult)
            return floor + (peak - floor) * half_cosine(p)

        return Curve(at, peak=peak, end=total)

    def _from_diffusers(self, name: str, frame: Frame, total: int) -> Curve:
        own = {k: v for k, v in self.params.items() if k in ("power", "lr_end", "step_rules")}
        warmup = frame.warmup if self.has_own_warmup() else 0
        curve = Diffusers(name=name, **own).define(
            replace(frame, clock=replace(frame.clock, total=total), warmup=warmup)
        )
        if (
            name == "constant_with_warmup"
            and self._either("warmup_steps", "num_warmup_steps")[1] is None
        ):
            note = f"num_warmup_steps is not set, so it is {_DEFAULT_WARMUP}, as in ai-toolkit"
            return replace(curve, notes=(note,))
        return curve

    def _name(self) -> str:
        return check_choice("name", self.name, _PARAMS_READ)

    def _either(self, key: str, param: str) -> tuple[str, Any]:
        """One setting that has two spellings: the one in use, and its value."""
        if not isinstance(self.params, Mapping):
            raise InputError("params", f"must be a mapping, not {self.params!r}")
        if param not in self.params:
            return key, getattr(self, key)
        if getattr(self, key) is not None:
            raise InputError(key, f"is the same setting as params.{param}: set only one")
        return f"params.{param}", self.params[param]
