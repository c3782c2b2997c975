"""The per-epoch cosine used with PyDGN."""

from __future__ import annotations

from dataclasses import dataclass

from harness.clock import Duration
from harness.errors import check_float
from harness.schedules.base import Curve, Frame
from harness.schedules.ports.common import Port, cosine_wave, horizon, progress


@dataclass(frozen=True, kw_only=True)
class PyDGNCosine(Port):
    """By epoch e of E: max(1e-6, e/W) while e < W, then a cosine of `num_cycles` waves."""

    interval: str = "epoch"
    num_cycles: float = 0.5
    total_steps: Duration | None = None

    def define(self, frame: Frame) -> Curve:
        warmup, total = frame.warmup, horizon(frame, "total_steps", self.total_steps)
        cycles = check_float("num_cycles", self.num_cycles)

        def at(e: int) -> float:
            if e < warmup:
                return frame.peak * max(1e-6, e / warmup)
            return frame.peak * cosine_wave(progress(e, warmup, total), cycles)

        return Curve(at, peak=frame.peak, end=total)
