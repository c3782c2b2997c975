"""LeRobot's schedules for VQ-BeT and Pi0."""

from __future__ import annotations

from dataclasses import dataclass

from harness.clock import Duration
from harness.errors import check_float
from harness.schedules.base import Curve, Frame
from harness.schedules.decays import half_cosine
from harness.schedules.ports.common import Port, cosine_wave, progress, steps_or_run_length


@dataclass(frozen=True, kw_only=True)
class VQBeT(Port):
    """Reproduces LeRobot's schedule for VQ-BeT: the peak, then a warmup from zero and a cosine.

    The peak holds for `vqvae_steps`, while the VQ-VAE trains. With n for the updates since then,
    the rate is `peak * n / W` during a warmup of W updates, and after it
    `peak * (1 + cos(2 * pi * num_cycles * (n - W) / (T - W))) / 2`. T is `total_steps`, by default
    the run's length. `num_cycles` counts whole waves, so 0.5 is one fall. The divisor leaves
    `vqvae_steps` out, so the decay doesn't finish by update T.

    >>> curve = VQBeT(vqvae_steps=2, warmup_steps=2).bind(6)
    >>> [round(curve(k), 3) for k in range(6)]
    [1.0, 1.0, 0.0, 0.5, 1.0, 0.854]
    """

    warmup_steps: Duration = "5%"
    vqvae_steps: Duration = "10%"
    num_cycles: float = 0.5
    total_steps: Duration | None = None

    def define(self, frame: Frame) -> Curve:
        vqvae_steps = frame.clock.steps("vqvae_steps", self.vqvae_steps)
        warmup = frame.warmup
        total = steps_or_run_length(frame, "total_steps", self.total_steps)
        cycles = check_float("num_cycles", self.num_cycles)

        def factor(n: int) -> float:
            if n < 0:
                return 1.0
            if n < warmup:
                return n / warmup
            return cosine_wave(progress(n, warmup, total), cycles)

        return Curve(
            lambda k: frame.peak * factor(k - vqvae_steps),
            peak=frame.peak,
            warmup=vqvae_steps + warmup,
            end=vqvae_steps + total,
            marks=((vqvae_steps, "VQ-VAE ends"),),
        )


@dataclass(frozen=True, kw_only=True)
class Pi0(Port):
    """Reproduces LeRobot's `cosine_decay_with_warmup`, which it uses for Pi0.

    During a warmup of W updates, update k has the rate `peak * (k + 1) / (W + 1)`. After it the
    rate is `decay_lr + (peak - decay_lr) * (1 + cos(pi * k / D)) / 2`, and `decay_lr` from k = D
    on. D is `decay_steps`, by default the run's length. The cosine counts from k = 0, so with a
    warmup the peak is never reached.

    >>> curve = Pi0(warmup_steps=1).bind(4)
    >>> [round(curve(k), 3) for k in range(4)]
    [0.5, 0.854, 0.5, 0.146]
    """

    warmup_steps: Duration = "5%"
    decay_steps: Duration | None = None
    decay_lr: float = 2.5e-6

    def define(self, frame: Frame) -> Curve:
        peak = frame.peak
        warmup = frame.warmup
        end = steps_or_run_length(frame, "decay_steps", self.decay_steps)
        floor = check_float("decay_lr", self.decay_lr, 0, peak)

        def at(k: int) -> float:
            if k < warmup:
                return peak * (k + 1) / (warmup + 1)
            return floor + (peak - floor) * half_cosine(min(1, k / end))

        return Curve(at, peak=peak, end=end)
