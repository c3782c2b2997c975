"""latent-diffusion's three LambdaLR schedules."""

from __future__ import annotations

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Any

from harness.clock import Clock, Duration, nearest_step
from harness.errors import InputError, check_float, check_list
from harness.schedules.base import Curve, Frame
from harness.schedules.decays import half_cosine
from harness.schedules.ports.common import Port, progress, steps_or_run_length


@dataclass(frozen=True)
class _Cycle:
    """A warmup from `f_start` to `f_max` and a fall to `f_min`, all as factors on the peak.

    Its methods take n, the number of an update counted from the start of the cycle.
    """

    warmup: int
    length: int
    """The updates in the cycle, warmup included."""
    f_start: float
    f_max: float
    f_min: float

    def __post_init__(self) -> None:
        check_float("f_max", self.f_max)
        for key, value in (("f_start", self.f_start), ("f_min", self.f_min)):
            if check_float(key, value) > self.f_max:
                raise InputError(key, f"must not be above f_max ({self.f_max}), and is {value}")

    def cosine(self, n: int) -> float:
        """Return the factor, for a fall along half a cosine that begins after the warmup."""
        p = min(1, progress(n, self.warmup, self.length))
        return self._factor(n, half_cosine(p))

    def linear(self, n: int) -> float:
        """Return the factor, for a fall along a line that is drawn from n = 0."""
        return self._factor(n, (self.length - n) / max(1, self.length))

    def _factor(self, n: int, share_of_fall_left: float) -> float:
        if n < self.warmup:
            return self.f_start + (self.f_max - self.f_start) * n / self.warmup
        return self.f_min + (self.f_max - self.f_min) * share_of_fall_left


@dataclass(frozen=True, kw_only=True)
class LDMCosine(Port):
    """Reproduces latent-diffusion's `LambdaWarmUpCosineScheduler`: a warmup, and then a cosine.

    The optimizer's rate is multiplied by a factor that rises in a line from `f_start` to `f_max`
    during the warmup. It then falls along half a cosine to `f_min`, and stays there. The fall ends
    at `decay_steps`, which includes the warmup and is by default the run's length.

    >>> curve = LDMCosine(warmup_steps=2).bind(4)
    >>> [round(curve(k), 3) for k in range(4)]
    [0.0, 0.5, 1.0, 0.5]
    """

    warmup_steps: Duration = "5%"
    decay_steps: Duration | None = None
    f_start: float = 1e-6
    f_max: float = 1.0
    f_min: float = 0.0

    def define(self, frame: Frame) -> Curve:
        end = steps_or_run_length(frame, "decay_steps", self.decay_steps)
        if self.decay_steps is not None and end < frame.warmup:
            raise InputError("decay_steps", f"{end} comes before the warmup's end, {frame.warmup}")
        cycle = _Cycle(frame.warmup, end, self.f_start, self.f_max, self.f_min)
        return Curve(lambda k: frame.peak * cycle.cosine(k), peak=frame.peak * self.f_max, end=end)


@dataclass(frozen=True, kw_only=True)
class _Cycles(Port):
    """The base of the schedules with several cycles, which differ in the shape of the fall."""

    warmup_steps: Duration | Sequence[Duration] = "5%"  # type: ignore[assignment]
    cycle_lengths: Duration | Sequence[Duration] = ("50%", "50%")
    f_start: float | Sequence[float] = 1e-6
    f_max: float | Sequence[float] = 1.0
    f_min: float | Sequence[float] = 0.0

    @abstractmethod
    def factor(self, cycle: _Cycle, n: int) -> float:
        """Return the factor on the peak at update n of a cycle."""

    def warmup_length(self, clock: Clock) -> int:
        """Return the warmup of the first cycle."""
        return clock.steps("warmup_steps", self._settings_by_cycle()["warmup_steps"][0])

    def define(self, frame: Frame) -> Curve:
        settings = self._settings_by_cycle()
        boundaries = _cycle_boundaries(settings["cycle_lengths"], frame.clock)
        cycles = []
        for index, (start, end) in enumerate(pairwise(boundaries)):
            cycle = _Cycle(
                warmup=frame.clock.steps("warmup_steps", settings["warmup_steps"][index]),
                length=end - start,
                f_start=settings["f_start"][index],
                f_max=settings["f_max"][index],
                f_min=settings["f_min"][index],
            )
            cycles.append(cycle)

        def at(k: int) -> float:
            k = min(k, boundaries[-1])  # past the last cycle the original crashes
            index = max(0, bisect_left(boundaries, k) - 1)  # a boundary is in the earlier cycle
            return frame.peak * self.factor(cycles[index], k - boundaries[index])

        last_cycle_falls = cycles[-1].f_min < cycles[-1].f_max
        later_cycles = enumerate(boundaries[1:-1], start=2)
        return Curve(
            at,
            peak=frame.peak * cycles[0].f_max,
            end=boundaries[-1] if last_cycle_falls else None,
            marks=tuple((k + 1, f"cycle {number}") for number, k in later_cycles),
        )

    def _settings_by_cycle(self) -> dict[str, Sequence[Any]]:
        """Return each setting as a list with an item for every cycle, repeating a lone value."""
        settings = {
            "warmup_steps": self.warmup_steps,
            "cycle_lengths": self.cycle_lengths,
            "f_start": self.f_start,
            "f_max": self.f_max,
            "f_min": self.f_min,
        }
        lists = {}
        for key, value in settings.items():
            if isinstance(value, list | tuple):
                lists[key] = check_list(key, value)
        lengths = {key: len(items) for key, items in lists.items()}
        if len(set(lengths.values())) > 1:
            shortest = min(lengths, key=lambda key: lengths[key])
            listed = ", ".join(f"{key} has {length}" for key, length in lengths.items())
            raise InputError(shortest, f"lists differ in length: {listed}")
        cycle_count = max(lengths.values(), default=1)
        return {key: lists.get(key, [value] * cycle_count) for key, value in settings.items()}


@dataclass(frozen=True, kw_only=True)
class LDMCosineCycles(_Cycles):
    """Reproduces latent-diffusion's `LambdaWarmUpCosineScheduler2`: `LDMCosine` in several cycles.

    In each of `cycle_lengths`, the factor on the optimizer's rate rises in a line from `f_start` to
    `f_max` during the warmup, and then falls along half a cosine to `f_min`. Each of these
    settings, and `warmup_steps`, is a list with an item for each cycle, or one value for all. An
    update on a boundary belongs to the earlier cycle, and past the last cycle the rate holds.

    >>> curve = LDMCosineCycles(warmup_steps=0, cycle_lengths=[2, 2]).bind(4)
    >>> [round(curve(k), 3) for k in range(4)]
    [1.0, 0.5, 0.0, 0.5]
    """

    def factor(self, cycle: _Cycle, n: int) -> float:
        return cycle.cosine(n)


@dataclass(frozen=True, kw_only=True)
class LDMLinearCycles(_Cycles):
    """Reproduces latent-diffusion's `LambdaLinearScheduler`: `LDMCosineCycles` with straight falls.

    In each of `cycle_lengths`, the factor on the optimizer's rate rises in a line from `f_start` to
    `f_max` during the warmup, and then falls in a line to `f_min`. Each of these settings, and
    `warmup_steps`, is a list with an item for each cycle, or one value for all.

    In the fall, update n of a cycle of L updates has the factor
    `f_min + (f_max - f_min) * (L - n) / L`. That line is drawn from n = 0, so the rate drops as the
    warmup ends, and misses `f_max`.

    >>> curve = LDMLinearCycles(warmup_steps=2, cycle_lengths=[4]).bind(4)
    >>> [round(curve(k), 3) for k in range(4)]
    [0.0, 0.5, 0.5, 0.25]
    """

    def factor(self, cycle: _Cycle, n: int) -> float:
        return cycle.linear(n)


def _cycle_boundaries(lengths: Sequence[Duration], clock: Clock) -> list[int]:
    """Return 0, and then the update at which each cycle ends."""
    boundaries = [0]
    exact_end = Fraction(0)  # carried unrounded, so that the cycles add up
    for length in lengths:
        if isinstance(length, int) and length > 1:
            # Published configs write 10000000000000 for "for ever", past the clock's limit.
            steps = Fraction(length)
        else:
            steps = clock.exact_steps("cycle_lengths", length, start=exact_end)
        if steps == 0:
            raise InputError("cycle_lengths", "must all be above 0")
        exact_end += steps
        boundaries.append(nearest_step(exact_end))
    return boundaries
