"""Schedules that hold the peak through warmup, then fall to `final_ratio` of it."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

from harness.clock import Clock, Duration, nearest_step
from harness.errors import InputError, check_choice, check_float, check_int
from harness.schedules.base import Curve, Frame, Schedule

Shape = Callable[[float], float]
"""The share of the fall still to come, at progress p in [0, 1)."""


def half_cosine(p: float) -> float:
    return (1 + math.cos(math.pi * p)) / 2


SHAPES: dict[str, Shape] = {
    "linear": lambda p: 1 - p,
    "cosine": half_cosine,
    "sqrt": lambda p: 1 - math.sqrt(p),
}


def floor_ratio(frame: Frame, final_ratio: float) -> float:
    # A rate can't end above its peak, but weight decay is often scheduled to rise.
    return check_float("final_ratio", final_ratio, 0, 1 if frame.is_rate else math.inf)


def fall(frame: Frame, shape: Shape, start: int, end: int, final_ratio: float) -> Curve:
    """Hold the peak up to update `start`, follow `shape`, and hold the floor from `end` on."""
    peak, ratio = frame.peak, floor_ratio(frame, final_ratio)

    def at(k: int) -> float:
        if k >= end:
            return peak * ratio
        if k <= start:
            return peak
        return peak * (ratio + (1 - ratio) * shape((k - start) / (end - start)))

    return Curve(at, peak=peak, end=end)


@dataclass(frozen=True, kw_only=True)
class Constant(Schedule):
    """The peak throughout."""

    def define(self, frame: Frame) -> Curve:
        return Curve(lambda k: frame.peak, peak=frame.peak)


@dataclass(frozen=True, kw_only=True)
class Decay(Schedule):
    """peak * (r + (1-r) f(p)), where p = min(1, (k-W)/D) and a subclass gives f."""

    decay_steps: Duration | None = None
    final_ratio: float = 0.0

    @abstractmethod
    def shape(self) -> Shape: ...

    def define(self, frame: Frame) -> Curve:
        clock = frame.clock
        end = max(clock.total, frame.warmup)
        if self.decay_steps is not None:
            warmup = clock.exact("warmup_steps", self.warmup_steps)
            end = nearest_step(warmup + clock.exact("decay_steps", self.decay_steps, warmup))
        return fall(frame, self.shape(), frame.warmup, end, self.final_ratio)


@dataclass(frozen=True, kw_only=True)
class Linear(Decay):
    """f(p) = 1 - p."""

    def shape(self) -> Shape:
        return SHAPES["linear"]


@dataclass(frozen=True, kw_only=True)
class Cosine(Decay):
    """f(p) = (1 + cos(pi p)) / 2."""

    def shape(self) -> Shape:
        return half_cosine


@dataclass(frozen=True, kw_only=True)
class Polynomial(Decay):
    """f(p) = (1 - p)^power."""

    power: float = 2.0

    def shape(self) -> Shape:
        power = check_float("power", self.power, strict=True)
        return lambda p: math.pow(1 - p, power)


@dataclass(frozen=True, kw_only=True)
class Rex(Decay):
    """f(p) = (1 - p) / (1 - d p)."""

    d: float = 0.5

    def shape(self) -> Shape:
        d = check_float("d", self.d, 0, 1)
        return lambda p: (1 - p) / (1 - d * p)


@dataclass(frozen=True, kw_only=True)
class WSD(Schedule):
    """Warm up, hold the peak, and fall over the run's last `cooldown_steps`.

    `cooldown_start` says instead where the fall begins, whatever the run's length.
    """

    warmup_steps: Duration = "5%"
    cooldown_steps: Duration = "20%"
    shape: str = "linear"
    final_ratio: float = 0.0
    cooldown_start: Duration | None = None

    def define(self, frame: Frame) -> Curve:
        total, shape = frame.clock.total, SHAPES[check_choice("shape", self.shape, SHAPES)]
        start = self._start(frame.clock)
        if start < min(frame.warmup, total):
            raise InputError(
                "warmup_steps",
                f"the warmup ends at {frame.warmup}, after the cooldown starts at {start}. "
                "Shorten it or cooldown_steps",
            )
        end = max(total, frame.warmup)
        curve = fall(frame, shape, max(start, frame.warmup), end, self.final_ratio)
        return replace(curve, marks=((start, "cooldown starts"),))

    def _start(self, clock: Clock) -> int:
        total = clock.total
        if self.cooldown_start is None:
            start = nearest_step(total - clock.exact_at_end("cooldown_steps", self.cooldown_steps))
            if start < 0:
                raise InputError(
                    "cooldown_steps", f"{total - start} is longer than the run, {total}"
                )
            return start
        if self.cooldown_steps != WSD.cooldown_steps:
            raise InputError("cooldown_start", "replaces cooldown_steps: set one of them, not both")
        if (start := clock.steps("cooldown_start", self.cooldown_start)) >= total:
            raise InputError("cooldown_start", f"{start} is not before the run's end, at {total}")
        return start


@dataclass(frozen=True, kw_only=True)
class CosineRestarts(Schedule):
    """A cosine that starts again each period; periods grow by `period_mult`."""

    period: Duration = "25%"
    period_mult: int = 1
    final_ratio: float = 0.0

    def define(self, frame: Frame) -> Curve:
        period, mult = (
            frame.clock.period("period", self.period),
            check_int("period_mult", self.period_mult),
        )
        ratio = floor_ratio(frame, self.final_ratio)

        def at(k: int) -> float:
            p = cycle_progress(max(0, k - frame.warmup), period, mult)
            return frame.peak * (ratio + (1 - ratio) * half_cosine(p))

        marks, start = [], frame.warmup
        for cycle in range(8):
            start += period * mult**cycle
            marks.append((start, "restart"))
        return Curve(at, peak=frame.peak, marks=tuple(marks))


def cycle_progress(k: int, period: int, mult: int) -> float:
    """How far update k is through its cycle, where each cycle is `mult` times the one before."""
    while mult > 1 and k >= period:
        k, period = k - period, period * mult
    return k % period / period
