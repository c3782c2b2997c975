"""The per-epoch cosine used with PyDGN."""

from __future__ import annotations

from dataclasses import dataclass

from harness.clock import Duration
from harness.errors import check_float
from harness.schedules.base import Curve, Frame
from harness.schedules.ports.common import Port, cosine_wave, progress, steps_or_run_length

_MIN_WARMUP_FACTOR = 1e-6


@dataclass(frozen=True, kw_only=True)
class PyDGNCosine(Port):
    """Reproduces the cosine with warmup that is used with PyDGN, which changes once an epoch.

    During a warmup of W epochs, epoch e (from 0) has the rate `peak * max(1e-6, e / W)`, so the
    whole first epoch is spent near zero. After it the rate is
    `peak * (1 + cos(2 * pi * num_cycles * (e - W) / (E - W))) / 2`, where E is `total_steps`, by
    default the run's epochs. `num_cycles` counts whole waves, so 0.5 is one fall.

    >>> curve = PyDGNCosine(warmup_steps=1).bind("3ep", steps_per_epoch=2)
    >>> [round(curve(k), 3) for k in range(6)]
    [0.0, 0.0, 1.0, 1.0, 0.5, 0.5]
    """

    interval: str = "epoch"
    num_cycles: float = 0.5
    total_steps: Duration | None = None

    def define(self, frame: Frame) -> Curve:
        warmup = frame.warmup
        total = steps_or_run_length(frame, "total_steps", self.total_steps)
        cycles = check_float("num_cycles", self.num_cycles)

        def at(epoch: int) -> float:
            if epoch < warmup:
                return frame.peak * max(_MIN_WARMUP_FACTOR, epoch / warmup)
            return frame.peak * cosine_wave(progress(epoch, warmup, total), cycles)

        return Curve(at, peak=frame.peak, end=total)
