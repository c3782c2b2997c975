"""Schedules whose values don't depend on when the run ends."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from harness.clock import Duration
from harness.errors import InputError, check_float, check_list
from harness.schedules.base import Curve, Frame, Schedule


@dataclass(frozen=True, kw_only=True)
class InverseSqrt(Schedule):
    """peak * sqrt(max(W, 1) / (k+1)) after warmup."""

    warmup_steps: Duration = "5%"

    def define(self, frame: Frame) -> Curve:
        warmup = max(frame.warmup, 1)
        return Curve(lambda k: frame.peak * math.sqrt(min(1, warmup / (k + 1))), peak=frame.peak)


@dataclass(frozen=True, kw_only=True)
class Noam(Schedule):
    """base_lr * dim^-0.5 * min(s^-0.5, s W^-1.5), with s = k+1. `peak` replaces the two factors."""

    warmup_steps: Duration = 100
    base_lr: float = 1.0
    dim: int | None = None
    peak: float | None = None

    def has_own_warmup(self) -> bool:
        return True

    def define(self, frame: Frame) -> Curve:
        warmup = max(frame.warmup, 1)  # W = 0 and W = 1 both leave s^-0.5
        if self.peak is not None:
            if self.base_lr != 1 or self.dim is not None:
                raise InputError("peak", "replaces base_lr and dim: set it or them, not both")
            scale = check_float("peak", self.peak) * math.sqrt(warmup)
        else:
            dim = frame.width if self.dim is None else self.dim
            if dim is None:
                raise InputError("dim", "the model has no `width` to default to. Set dim, or peak")
            scale = check_float("base_lr", self.base_lr) * math.pow(
                check_float("dim", dim, 1), -0.5
            )
        slope = math.pow(warmup, -1.5)
        return Curve(
            lambda k: scale * min(math.pow(k + 1, -0.5), (k + 1) * slope),
            peak=scale / math.sqrt(warmup),
            absolute=True,
        )


@dataclass(frozen=True, kw_only=True)
class Eden(Schedule):
    """peak * (1 + (k/B)^2)^-0.25 * (1 + (epoch/E)^2)^-0.25 * min(1, 0.5 + 0.5 k/W)."""

    warmup_steps: Duration = "5%"
    lr_batches: float = 5000
    lr_epochs: float = 4

    def has_own_warmup(self) -> bool:
        return True

    def define(self, frame: Frame) -> Curve:
        batches = check_float("lr_batches", self.lr_batches, 1e-6)
        epochs = check_float("lr_epochs", self.lr_epochs, 1e-6)
        clock, warmup = frame.clock, frame.warmup
        clock.epoch_length("lr_epochs")  # a stream has none

        def at(k: int) -> float:
            slowing = (1 + (k / batches) ** 2) * (1 + (clock.epoch(k) / epochs) ** 2)
            ramp = 0.5 + 0.5 * k / warmup if k < warmup else 1
            return frame.peak * math.pow(slowing, -0.25) * ramp

        return Curve(at)


@dataclass(frozen=True, kw_only=True)
class Step(Schedule):
    """peak * gamma^floor(k / step_size)."""

    step_size: Duration = "34%"
    gamma: float = 0.1

    def define(self, frame: Frame) -> Curve:
        size, gamma = (
            frame.clock.period("step_size", self.step_size),
            check_float("gamma", self.gamma, 0, 1),
        )
        return Curve(
            lambda k: frame.peak * gamma ** (k // size),
            peak=frame.peak,
            marks=tuple((size * n, "drop") for n in range(1, 9)),
        )


@dataclass(frozen=True, kw_only=True)
class MultiStep(Schedule):
    """peak * gamma^(milestones reached)."""

    milestones: Sequence[Duration] = ("50%", "75%")
    gamma: float = 0.1

    def define(self, frame: Frame) -> Curve:
        gamma = check_float("gamma", self.gamma, 0, 1)
        drops = [
            frame.clock.steps("milestones", m) for m in check_list("milestones", self.milestones)
        ]
        if any(a > b for a, b in pairwise(drops)):
            raise InputError("milestones", f"must be in rising order, and they fall at {drops}")
        late = drops[-1] >= frame.clock.total + frame.offset
        return Curve(
            lambda k: frame.peak * gamma ** bisect_right(drops, k),
            peak=frame.peak,
            marks=tuple((k, "drop") for k in drops),
            notes=(f"the run ends before the milestone at {self.milestones[-1]}",) if late else (),
        )


@dataclass(frozen=True, kw_only=True)
class Exponential(Schedule):
    """peak * gamma^k."""

    gamma: float = 0.995

    def define(self, frame: Frame) -> Curve:
        gamma = check_float("gamma", self.gamma, 0, 1)
        return Curve(lambda k: frame.peak * gamma**k, peak=frame.peak)
