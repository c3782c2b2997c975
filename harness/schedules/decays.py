"""Schedules that reach the peak as the warmup ends, and then fall to `final_ratio` times it."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

from harness.clock import Clock, Duration, nearest_step
from harness.errors import InputError, check_choice, check_float, check_int
from harness.schedules.base import MARKED_REPEATS, Curve, Frame, Schedule

Shape = Callable[[float], float]
"""A function from the progress p through a decay, 0 <= p < 1, to the share of the fall to come."""


def half_cosine(p: float) -> float:
    """Fall from 1 at p = 0 to 0 at p = 1, along half a period of a cosine."""
    return (1 + math.cos(math.pi * p)) / 2


SHAPES: dict[str, Shape] = {
    "linear": lambda p: 1 - p,
    "cosine": half_cosine,
    "sqrt": lambda p: 1 - math.sqrt(p),
}


@dataclass(frozen=True, kw_only=True)
class Constant(Schedule):
    """Holds the rate at the peak, from the end of the warmup on.

    >>> curve = Constant(warmup_steps=2).bind(4)
    >>> [round(curve(k), 3) for k in range(4)]
    [0.5, 1.0, 1.0, 1.0]
    """

    def define(self, frame: Frame) -> Curve:
        return Curve(lambda k: frame.peak, peak=frame.peak)


@dataclass(frozen=True, kw_only=True)
class Decay(Schedule):
    """The base of schedules that fall from the peak to `final_ratio` times it, and stay there.

    The rate is `peak * (r + (1 - r) * f(p))`, where r is `final_ratio` and a subclass gives the
    shape f. The progress p goes from 0 to 1 over the `decay_steps` that follow the warmup.
    """

    decay_steps: Duration | None = None
    """None is the rest of the run."""
    final_ratio: float = 0.0

    @abstractmethod
    def shape(self) -> Shape:
        """Return f, which falls from 1 towards 0 as p goes from 0 to 1."""

    def define(self, frame: Frame) -> Curve:
        clock = frame.clock
        if self.decay_steps is None:
            end = max(clock.total, frame.warmup)
        else:
            # The sum is rounded and not its parts, so that 25% and 75% end with the run.
            warmup = clock.exact_steps("warmup_steps", self.warmup_steps)
            decay = clock.exact_steps("decay_steps", self.decay_steps, start=warmup)
            end = nearest_step(warmup + decay)
        return _decay_curve(frame, self.shape(), frame.warmup, end, self.final_ratio)


@dataclass(frozen=True, kw_only=True)
class Linear(Decay):
    """Falls in a straight line from the peak to `final_ratio` times it, and stays there.

    The rate is `peak * (r + (1 - r) * (1 - p))`, where r is `final_ratio`. The progress p goes from
    0 to 1 over the `decay_steps` that follow the warmup, by default the rest of the run.

    >>> curve = Linear().bind(4)
    >>> [round(curve(k), 3) for k in range(4)]
    [1.0, 0.75, 0.5, 0.25]
    """

    def shape(self) -> Shape:
        return SHAPES["linear"]


@dataclass(frozen=True, kw_only=True)
class Cosine(Decay):
    """Falls along half a cosine from the peak to `final_ratio` times it, and stays there.

    The rate is `peak * (r + (1 - r) * (1 + cos(pi * p)) / 2)`, where r is `final_ratio`. The
    progress p goes from 0 to 1 over the `decay_steps` that follow the warmup, by default the rest
    of the run. From Loshchilov and Hutter, SGDR.

    >>> curve = Cosine().bind(4)
    >>> [round(curve(k), 3) for k in range(4)]
    [1.0, 0.854, 0.5, 0.146]
    """

    def shape(self) -> Shape:
        return half_cosine


@dataclass(frozen=True, kw_only=True)
class Polynomial(Decay):
    """Falls along a power curve from the peak to `final_ratio` times it, and stays there.

    The rate is `peak * (r + (1 - r) * (1 - p)^power)`, where r is `final_ratio`. The progress p
    goes from 0 to 1 over the `decay_steps` that follow the warmup, by default the rest of the run.
    At a `power` of 1 it is a straight line. It follows torch's `PolynomialLR`.

    >>> curve = Polynomial(power=2).bind(5)
    >>> [round(curve(k), 3) for k in range(5)]
    [1.0, 0.64, 0.36, 0.16, 0.04]
    """

    power: float = 2.0

    def shape(self) -> Shape:
        power = check_float("power", self.power, strict=True)
        return lambda p: math.pow(1 - p, power)


@dataclass(frozen=True, kw_only=True)
class Rex(Decay):
    """Stays high for longer than a straight line, then drops to `final_ratio` times the peak.

    The rate is `peak * (r + (1 - r) * (1 - p) / (1 - d * p))`, where r is `final_ratio`. The
    progress p goes from 0 to 1 over the `decay_steps` that follow the warmup, by default the rest
    of the run. `d=0` is a straight line. From Chen, Wolfe and Kyrillidis, REX, whose d is 0.5.

    >>> curve = Rex().bind(4)
    >>> [round(curve(k), 3) for k in range(4)]
    [1.0, 0.857, 0.667, 0.4]
    """

    d: float = 0.5

    def shape(self) -> Shape:
        d = check_float("d", self.d, 0, 1)
        return lambda p: (1 - p) / (1 - d * p)


@dataclass(frozen=True, kw_only=True)
class WSD(Schedule):
    """Warms up, holds the peak, and falls to `final_ratio` times it as the run ends.

    The cooldown takes the run's last `cooldown_steps`. Or `cooldown_start` says where it begins,
    whatever the run's length. In it the rate is `peak * (r + (1 - r) * f(p))`, where r is
    `final_ratio` and the progress p goes from 0 to 1. `shape` chooses f: `linear` is `1 - p`,
    `cosine` is `(1 + cos(pi * p)) / 2`, and `sqrt` is `1 - sqrt(p)`.

    This is the warmup-stable-decay schedule of Hu et al., MiniCPM. `sqrt` is from Hägele et al.

    >>> curve = WSD(warmup_steps=2, cooldown_steps=4).bind(8)
    >>> [round(curve(k), 3) for k in range(8)]
    [0.5, 1.0, 1.0, 1.0, 1.0, 0.75, 0.5, 0.25]
    """

    warmup_steps: Duration = "5%"
    cooldown_steps: Duration = "20%"
    shape: str = "linear"
    final_ratio: float = 0.0
    cooldown_start: Duration | None = None

    def define(self, frame: Frame) -> Curve:
        total = frame.clock.total
        shape = SHAPES[check_choice("shape", self.shape, SHAPES)]
        start = self._first_cooldown_step(frame.clock)
        if start < min(frame.warmup, total):
            raise InputError(
                "warmup_steps",
                f"the warmup ends at {frame.warmup}, after the cooldown starts at {start}. "
                "Shorten it or cooldown_steps",
            )
        # With no cooldown, the warmup may outlast the run.
        end = max(total, frame.warmup)
        curve = _decay_curve(frame, shape, max(start, frame.warmup), end, self.final_ratio)
        return replace(curve, marks=((start, "cooldown starts"),))

    def _first_cooldown_step(self, clock: Clock) -> int:
        total = clock.total
        if self.cooldown_start is None:
            cooldown = clock.exact_steps_at_end("cooldown_steps", self.cooldown_steps)
            start = nearest_step(total - cooldown)
            if start < 0:
                raise InputError(
                    "cooldown_steps", f"{total - start} is longer than the run, {total}"
                )
            return start
        if self.cooldown_steps != WSD.cooldown_steps:  # not the default, so the user set it
            raise InputError("cooldown_start", "replaces cooldown_steps: set one of them, not both")
        start = clock.steps("cooldown_start", self.cooldown_start)
        if start >= total:
            raise InputError("cooldown_start", f"{start} is not before the run's end, at {total}")
        return start


@dataclass(frozen=True, kw_only=True)
class CosineRestarts(Schedule):
    """Falls along half a cosine in each cycle, and jumps back to the peak as the next one begins.

    The first cycle follows the warmup and lasts `period`. Each later one is `period_mult` times as
    long as the one before. The rate is `peak * (r + (1 - r) * (1 + cos(pi * p)) / 2)`, where r is
    `final_ratio` and the progress p goes from 0 to 1 in each cycle. It follows torch's
    `CosineAnnealingWarmRestarts`.

    >>> curve = CosineRestarts(period=2).bind(4)
    >>> [round(curve(k), 3) for k in range(4)]
    [1.0, 0.5, 1.0, 0.5]
    """

    period: Duration = "25%"
    period_mult: int = 1
    final_ratio: float = 0.0

    def define(self, frame: Frame) -> Curve:
        period = frame.clock.period("period", self.period)
        period_mult = check_int("period_mult", self.period_mult)
        ratio = _check_final_ratio(frame, self.final_ratio)

        def at(k: int) -> float:
            p = cycle_progress(max(0, k - frame.warmup), period, period_mult)
            return frame.peak * (ratio + (1 - ratio) * half_cosine(p))

        marks = []
        restart = frame.warmup
        for cycle in range(MARKED_REPEATS):
            restart += period * period_mult**cycle
            marks.append((restart, "restart"))
        return Curve(at, peak=frame.peak, marks=tuple(marks))


def cycle_progress(k: int, period: int, period_mult: int) -> float:
    """Return how far update k is through its cycle, from 0 up to but not including 1.

    The first cycle lasts `period`, and each later one `period_mult` times the one before.
    """
    while period_mult > 1 and k >= period:
        k -= period
        period *= period_mult
    return k % period / period


def _check_final_ratio(frame: Frame, final_ratio: float) -> float:
    # A rate can't end above its peak, but weight decay is often scheduled to rise.
    highest = 1 if frame.is_rate else math.inf
    return check_float("final_ratio", final_ratio, 0, highest)


def _decay_curve(frame: Frame, shape: Shape, start: int, end: int, final_ratio: float) -> Curve:
    """Return a curve that holds the peak up to `start`, follows `shape`, and holds from `end`."""
    peak = frame.peak
    ratio = _check_final_ratio(frame, final_ratio)

    def at(k: int) -> float:
        if k >= end:
            return peak * ratio
        if k <= start:
            return peak
        p = (k - start) / (end - start)
        return peak * (ratio + (1 - ratio) * shape(p))

    return Curve(at, peak=peak, end=end)
