"""LeRobot's schedules for VQ-BeT and Pi0."""

from __future__ import annotations

from dataclasses import dataclass

from harness.clock import Duration
from harness.errors import check_float
from harness.schedules.base import Curve, Frame
from harness.schedules.decays import half_cosine
from harness.schedules.ports.common import Port, cosine_wave, horizon, progress


@dataclass(frozen=True, kw_only=True)
class VQBeT(Port):
    """The peak while the VQ-VAE trains, then a warmup from zero and a cosine.

    The cosine's divisor leaves `vqvae_steps` out, so the decay doesn't finish.
    """

    warmup_steps: Duration = "5%"
    vqvae_steps: Duration = "10%"
    num_cycles: float = 0.5
    total_steps: Duration | None = None

    def define(self, frame: Frame) -> Curve:
        first, warmup = frame.clock.steps("vqvae_steps", self.vqvae_steps), frame.warmup
        total = horizon(frame, "total_steps", self.total_steps)
        cycles = check_float("num_cycles", self.num_cycles)

        def factor(k: int) -> float:
            if k < 0:
                return 1.0
            return k / warmup if k < warmup else cosine_wave(progress(k, warmup, total), cycles)

        return Curve(
            lambda k: frame.peak * factor(k - first),
            peak=frame.peak,
            warmup=first + warmup,
            end=first + total,
            marks=((first, "VQ-VAE ends"),),
        )


@dataclass(frozen=True, kw_only=True)
class Pi0(Port):
    """(k+1)/(W+1), then a cosine to `decay_lr`. It counts from k = 0, so it misses the peak."""

    warmup_steps: Duration = "5%"
    decay_steps: Duration | None = None
    decay_lr: float = 2.5e-6

    def define(self, frame: Frame) -> Curve:
        peak, warmup = frame.peak, frame.warmup
        end = horizon(frame, "decay_steps", self.decay_steps)
        floor = check_float("decay_lr", self.decay_lr, 0, peak)

        def at(k: int) -> float:
            if k < warmup:
                return peak * (k + 1) / (warmup + 1)
            return floor + (peak - floor) * half_cosine(min(1, k / end))

        return Curve(at, peak=peak, end=end)
