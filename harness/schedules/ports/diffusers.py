"""The schedules of diffusers' `get_scheduler`, which LeRobot calls "diffuser"."""

from __future__ import annotations

import math
from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise

from harness.clock import Duration
from harness.errors import InputError, check_choice, check_float, check_int
from harness.schedules.base import Curve, Frame
from harness.schedules.decays import Shape, half_cosine
from harness.schedules.ports.common import Port, cosine_wave, progress, steps_or_run_length

_KEYS_BY_NAME = {
    "linear": ("warmup_steps", "total_steps"),
    "cosine": ("warmup_steps", "total_steps"),
    "cosine_with_restarts": ("warmup_steps", "total_steps", "num_cycles"),
    "polynomial": ("warmup_steps", "total_steps", "power", "lr_end"),
    "constant": (),
    "constant_with_warmup": ("warmup_steps",),
    "piecewise_constant": ("step_rules",),
}
_DEFAULT_LR_END = 1e-7


@dataclass(frozen=True, kw_only=True)
class Diffusers(Port):
    """Reproduces the schedule that diffusers' `get_scheduler` gives for `name`.

    During a warmup of W updates, update k has the rate `peak * k / W`, so the first has rate zero.
    The progress p then goes from 0 to 1 at `total_steps`, by default the run's length:

    - `linear`: `peak * (1 - p)`.
    - `cosine`: `peak * (1 + cos(pi * p)) / 2`, which climbs again past `total_steps`.
    - `cosine_with_restarts`: that fall, `num_cycles` times over (by default once), and then zero.
    - `polynomial`: `lr_end + (peak - lr_end) * (1 - p)^power`. The defaults are 1e-7 and 1.
    - `constant` and `constant_with_warmup`: the peak.
    - `piecewise_constant`: multiples of the peak. `step_rules="1:100,0.1:300,0.01"` is 1 until
      update 100, 0.1 until update 300, and 0.01 from there on.

    `num_cycles`, `power`, `lr_end` and `step_rules` are refused for a name that would ignore them.

    >>> curve = Diffusers(name="linear", warmup_steps=2).bind(4)
    >>> [round(curve(k), 3) for k in range(4)]
    [0.0, 0.5, 1.0, 0.5]
    """

    name: str = "cosine"
    total_steps: Duration | None = None
    num_cycles: float | None = None
    power: float | None = None
    lr_end: float | None = None
    step_rules: str | None = None

    def define(self, frame: Frame) -> Curve:
        name = check_choice("name", self.name, _KEYS_BY_NAME)
        peak = frame.peak
        warmup = frame.warmup
        self._refuse_ignored_settings(name, warmup)
        if name == "piecewise_constant":
            return self._piecewise_curve(peak)
        total = steps_or_run_length(frame, "total_steps", self.total_steps)
        shape = self._shape(name, peak)

        def at(k: int) -> float:
            if k < warmup:
                return peak * (k / warmup)
            return peak * shape(progress(k, warmup, total))

        decays = "total_steps" in _KEYS_BY_NAME[name]
        return Curve(at, peak=peak, end=total if decays else None)

    def _refuse_ignored_settings(self, name: str, warmup: int) -> None:
        settings = {
            "warmup_steps": warmup or None,
            "total_steps": self.total_steps,
            "num_cycles": self.num_cycles,
            "power": self.power,
            "lr_end": self.lr_end,
            "step_rules": self.step_rules,
        }
        for key, value in settings.items():
            if value is not None and key not in _KEYS_BY_NAME[name]:
                readers = ", ".join(other for other, keys in _KEYS_BY_NAME.items() if key in keys)
                raise InputError(key, f"diffusers ignores it for {name}. It applies to: {readers}")

    def _shape(self, name: str, peak: float) -> Shape:
        """Return the factor on the peak as a function of the progress, which may pass 1."""
        if name == "linear":
            return lambda p: max(0.0, 1 - p)
        if name == "cosine":
            return lambda p: cosine_wave(p, cycles=0.5)
        if name == "cosine_with_restarts":
            cycles = check_float("num_cycles", 1 if self.num_cycles is None else self.num_cycles)
            return lambda p: half_cosine(cycles * p % 1) if p < 1 else 0.0
        if name == "polynomial":
            return self._polynomial_shape(peak)
        return lambda p: 1.0

    def _polynomial_shape(self, peak: float) -> Shape:
        power = check_float("power", 1 if self.power is None else self.power)
        lr_end = check_float("lr_end", _DEFAULT_LR_END if self.lr_end is None else self.lr_end)
        if lr_end >= peak:
            raise InputError("lr_end", f"must be below optimizer.lr ({peak:g}), not {lr_end:g}")

        def shape(p: float) -> float:
            if p > 1:
                return lr_end / peak
            return ((peak - lr_end) * math.pow(1 - p, power) + lr_end) / peak

        return shape

    def _piecewise_curve(self, peak: float) -> Curve:
        factors, written_ends = _parse_step_rules(str(self.step_rules))
        rates = [peak * check_float("step_rules", factor) for factor in factors]
        ends = [check_int("step_rules", end, 0) for end in written_ends]
        if any(earlier >= later for earlier, later in pairwise(ends)):
            raise InputError("step_rules", f"the steps must rise, and they are {ends}")
        marks = tuple((k, "next rule") for k in ends)
        return Curve(lambda k: rates[bisect_right(ends, k)], marks=marks)


def _parse_step_rules(text: str) -> tuple[list[float], list[float]]:
    """Split `1:100,0.1:300,0.01` into the factors [1, 0.1, 0.01] and their ends [100, 300]."""
    *rules, last_factor = text.split(",")
    factors = []
    ends = []
    try:
        for rule in rules:
            factor, end = rule.split(":")
            factors.append(float(factor))
            ends.append(float(end))
        factors.append(float(last_factor))
    except ValueError:
        cause = f"must look like '1:100,0.1:300,0.01' (factor:until,...,last), not {text}"
        raise InputError("step_rules", cause) from None
    return factors, ends
