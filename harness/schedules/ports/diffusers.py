"""diffusers' `get_scheduler`, which LeRobot calls "diffuser"."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from harness.clock import Duration
from harness.errors import InputError, check_choice, check_float, check_int
from harness.schedules.base import Curve, Frame
from harness.schedules.decays import half_cosine
from harness.schedules.ports.common import Port, cosine_wave, horizon, progress

KEYS_READ = {
    "linear": ("warmup_steps", "total_steps"),
    "cosine": ("warmup_steps", "total_steps"),
    "cosine_with_restarts": ("warmup_steps", "total_steps", "num_cycles"),
    "polynomial": ("warmup_steps", "total_steps", "power", "lr_end"),
    "constant": (),
    "constant_with_warmup": ("warmup_steps",),
    "piecewise_constant": ("step_rules",),
}


@dataclass(frozen=True, kw_only=True)
class Diffusers(Port):
    """One of diffusers' seven schedules, by `name`. Warmup is k/W, so it starts from zero."""

    name: str = "cosine"
    total_steps: Duration | None = None
    num_cycles: float | None = None
    power: float | None = None
    lr_end: float | None = None
    step_rules: str | None = None

    def define(self, frame: Frame) -> Curve:
        name = check_choice("name", self.name, KEYS_READ)
        peak, warmup = frame.peak, frame.warmup
        for key in ("warmup_steps", "total_steps", "num_cycles", "power", "lr_end", "step_rules"):
            is_set = warmup > 0 if key == "warmup_steps" else getattr(self, key) is not None
            if is_set and key not in KEYS_READ[name]:
                readers = ", ".join(other for other, keys in KEYS_READ.items() if key in keys)
                raise InputError(key, f"diffusers ignores it for {name}. It applies to: {readers}")
        if name == "piecewise_constant":
            return self._piecewise(peak)
        total, shape = horizon(frame, "total_steps", self.total_steps), self._shape(name, peak)

        def at(k: int) -> float:
            return peak * (k / warmup if k < warmup else shape(progress(k, warmup, total)))

        return Curve(at, peak=peak, end=total if "total_steps" in KEYS_READ[name] else None)

    def _shape(self, name: str, peak: float) -> Callable[[float], float]:
        if name == "linear":
            return lambda p: max(0.0, 1 - p)
        if name == "cosine":
            return lambda p: cosine_wave(p, 0.5)
        if name == "cosine_with_restarts":
            cycles = check_float("num_cycles", 1 if self.num_cycles is None else self.num_cycles)
            return lambda p: half_cosine(cycles * p % 1) if p < 1 else 0.0
        if name == "polynomial":
            power = check_float("power", 1 if self.power is None else self.power)
            end = check_float("lr_end", 1e-7 if self.lr_end is None else self.lr_end)
            if end >= peak:
                raise InputError("lr_end", f"must be below optimizer.lr ({peak:g}), not {end:g}")
            return lambda p: ((peak - end) * math.pow(1 - p, power) + end if p <= 1 else end) / peak
        return lambda p: 1.0

    def _piecewise(self, peak: float) -> Curve:
        *rules, last = str(self.step_rules).split(",")
        try:
            pairs = [(float(factor), float(end)) for factor, end in (r.split(":") for r in rules)]
            factors = [*(factor for factor, _ in pairs), float(last)]
        except ValueError:
            raise InputError(
                "step_rules",
                "must look like '1:100,0.1:300,0.01' "
                f"(factor:until,...,last), not {self.step_rules}",
            ) from None
        rates = [peak * check_float("step_rules", factor) for factor in factors]
        ends = [check_int("step_rules", end, 0) for _, end in pairs]
        if any(a >= b for a, b in pairwise(ends)):
            raise InputError("step_rules", f"the steps must rise, and they are {ends}")
        return Curve(
            lambda k: rates[bisect_right(ends, k)], marks=tuple((k, "next rule") for k in ends)
        )
