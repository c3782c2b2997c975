"""latent-diffusion's three LambdaLR schedules."""

from __future__ import annotations

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from harness.clock import Clock, Duration, nearest_step
from harness.errors import InputError, check_float, check_list
from harness.schedules.base import Curve, Frame
from harness.schedules.decays import half_cosine
from harness.schedules.ports.common import Port, horizon, progress


@dataclass(frozen=True)
class _Cycle:
    warmup: int
    length: int
    start: float
    high: float
    low: float

    def __post_init__(self) -> None:
        check_float("f_max", self.high)
        for key, value in (("f_start", self.start), ("f_min", self.low)):
            if check_float(key, value) > self.high:
                raise InputError(key, f"must not be above f_max ({self.high}), and is {value}")

    def factor(self, n: int, left: float) -> float:
        """At step n of the cycle, with the share `left` of the fall to come."""
        if n < self.warmup:
            return self.start + (self.high - self.start) * n / self.warmup
        return self.low + (self.high - self.low) * left

    def cosine(self, n: int) -> float:
        return self.factor(n, half_cosine(min(1, progress(n, self.warmup, self.length))))

    def linear(self, n: int) -> float:
        return self.factor(n, (self.length - n) / max(1, self.length))


@dataclass(frozen=True, kw_only=True)
class LDMCosine(Port):
    """A line from `f_start` to `f_max`, then a cosine that reaches `f_min` at `decay_steps`."""

    warmup_steps: Duration = "5%"
    decay_steps: Duration | None = None
    f_start: float = 1e-6
    f_max: float = 1.0
    f_min: float = 0.0

    def define(self, frame: Frame) -> Curve:
        end = horizon(frame, "decay_steps", self.decay_steps)
        if self.decay_steps is not None and end < frame.warmup:
            raise InputError("decay_steps", f"{end} comes before the warmup's end, {frame.warmup}")
        cycle = _Cycle(frame.warmup, end, self.f_start, self.f_max, self.f_min)
        return Curve(lambda k: frame.peak * cycle.cosine(k), peak=frame.peak * self.f_max, end=end)


@dataclass(frozen=True, kw_only=True)
class _Cycles(Port):
    """Each key is a list with one item a cycle, or one value for all of them."""

    warmup_steps: Duration | Sequence[Duration] = "5%"  # type: ignore[assignment]
    cycle_lengths: Duration | Sequence[Duration] = ("50%", "50%")
    f_start: float | Sequence[float] = 1e-6
    f_max: float | Sequence[float] = 1.0
    f_min: float | Sequence[float] = 0.0

    @abstractmethod
    def factor(self, cycle: _Cycle, n: int) -> float: ...

    def warmup_length(self, clock: Clock) -> int:
        return clock.steps("warmup_steps", self._columns()[0][0])

    def define(self, frame: Frame) -> Curve:
        warmups, lengths, *factors = self._columns()
        # Published configs write 10000000000000 for "for ever", which is past the clock's limit.
        exact = [Fraction(0)]
        for length in lengths:
            is_count = isinstance(length, int) and length > 1
            own = length if is_count else frame.clock.exact("cycle_lengths", length, exact[-1])
            if not own:
                raise InputError("cycle_lengths", "must all be above 0")
            exact.append(exact[-1] + own)
        edges = list(map(nearest_step, exact))
        cycles = [
            _Cycle(frame.clock.steps("warmup_steps", warmup), end - start, *rest)
            for warmup, start, end, *rest in zip(
                warmups, edges[:-1], edges[1:], *factors, strict=True
            )
        ]

        def at(k: int) -> float:
            k = min(k, edges[-1])  # past the last cycle the origin crashes
            i = max(0, bisect_left(edges, k) - 1)  # a boundary belongs to the earlier cycle
            return frame.peak * self.factor(cycles[i], k - edges[i])

        return Curve(
            at,
            peak=frame.peak * cycles[0].high,
            end=edges[-1] if cycles[-1].low < cycles[-1].high else None,
            marks=tuple((k + 1, f"cycle {i}") for i, k in enumerate(edges[1:-1], 2)),
        )

    def _columns(self) -> list[Sequence[Any]]:
        keys = ("warmup_steps", "cycle_lengths", "f_start", "f_max", "f_min")
        values = {key: getattr(self, key) for key in keys}
        lists = {k: check_list(k, v) for k, v in values.items() if isinstance(v, list | tuple)}
        counts = {key: len(value) for key, value in lists.items()}
        if len(set(counts.values())) > 1:
            found = ", ".join(f"{key} has {count}" for key, count in counts.items())
            raise InputError(
                min(counts, key=counts.__getitem__), f"lists differ in length: {found}"
            )
        return [lists.get(key, [values[key]] * max(counts.values(), default=1)) for key in keys]


@dataclass(frozen=True, kw_only=True)
class LDMCosineCycles(_Cycles):
    """`LDMCosine`, once a cycle."""

    def factor(self, cycle: _Cycle, n: int) -> float:
        return cycle.cosine(n)


@dataclass(frozen=True, kw_only=True)
class LDMLinearCycles(_Cycles):
    """After warmup, f_min + (f_max - f_min) (L-n)/L. It counts from n = 0, so it misses f_max."""

    def factor(self, cycle: _Cycle, n: int) -> float:
        return cycle.linear(n)
