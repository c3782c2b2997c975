"""Schedules with no end: their formulas don't use the run's length."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from harness.clock import Duration
from harness.errors import InputError, check_float, check_list
from harness.schedules.base import MARKED_REPEATS, Curve, Frame, Schedule


@dataclass(frozen=True, kw_only=True)
class InverseSqrt(Schedule):
    """Warms up to the peak, and then falls with the inverse square root of the update's number.

    After a warmup of W updates, update k has the rate `peak * sqrt(max(W, 1) / (k + 1))`. This is
    the shape of `Noam`, with the optimizer's rate as its peak.

    >>> curve = InverseSqrt(warmup_steps=4).bind(100)
    >>> [round(curve(k), 3) for k in (0, 3, 15, 63)]
    [0.25, 1.0, 0.5, 0.25]
    """

    warmup_steps: Duration = "5%"

    def define(self, frame: Frame) -> Curve:
        warmup = max(frame.warmup, 1)
        return Curve(lambda k: frame.peak * math.sqrt(min(1, warmup / (k + 1))), peak=frame.peak)


@dataclass(frozen=True, kw_only=True)
class Noam(Schedule):
    """Rises in a straight line, then falls as an inverse square root, as in the first Transformer.

    The rate is `base_lr * dim^-0.5 * min(s^-0.5, s * W^-1.5)`, where s counts updates from 1 and W
    is the length of the warmup. `dim` defaults to the model's width. In place of `base_lr` and
    `dim`, `peak` may give the highest rate, which is reached at s = W. The optimizer's rate is
    unused. From Vaswani et al.

    >>> curve = Noam(dim=512, warmup_steps=4000).bind(100_000)
    >>> round(curve(3999), 6)  # the highest rate
    0.000699
    """

    warmup_steps: Duration = 100
    base_lr: float = 1.0
    dim: int | None = None
    peak: float | None = None

    def has_own_warmup(self) -> bool:
        return True

    def define(self, frame: Frame) -> Curve:
        warmup = max(frame.warmup, 1)  # W = 0 and W = 1 both leave s^-0.5
        scale = self._scale(warmup, frame.width)
        slope = math.pow(warmup, -1.5)
        return Curve(
            lambda k: scale * min(math.pow(k + 1, -0.5), (k + 1) * slope),
            peak=scale / math.sqrt(warmup),
            absolute=True,
        )

    def _scale(self, warmup: int, model_width: int | None) -> float:
        """Return the formula's constant factor: `base_lr * dim^-0.5`, or what `peak` implies."""
        if self.peak is not None:
            if self.base_lr != 1 or self.dim is not None:
                raise InputError("peak", "replaces base_lr and dim: set it or them, not both")
            return check_float("peak", self.peak) * math.sqrt(warmup)
        dim = model_width if self.dim is None else self.dim
        if dim is None:
            raise InputError("dim", "the model has no `width` to default to. Set dim, or peak")
        base_lr = check_float("base_lr", self.base_lr)
        return base_lr * math.pow(check_float("dim", dim, 1), -0.5)


@dataclass(frozen=True, kw_only=True)
class Eden(Schedule):
    """Falls with both the count of updates and the count of epochs, as in icefall and VALL-E.

    Update k, after e whole epochs, has the rate
    `peak * (1 + (k / lr_batches)^2)^-0.25 * (1 + (e / lr_epochs)^2)^-0.25`. During a warmup of W
    updates that is multiplied by `0.5 + 0.5 * k / W`. So the fall sets in at about `lr_batches`
    updates, and at about `lr_epochs` epochs. The data must have epochs.

    >>> curve = Eden(warmup_steps=0, lr_batches=100, lr_epochs=1).bind("2ep", steps_per_epoch=100)
    >>> [round(curve(k), 3) for k in (0, 100)]
    [1.0, 0.707]
    """

    warmup_steps: Duration = "5%"
    lr_batches: float = 5000
    lr_epochs: float = 4

    def has_own_warmup(self) -> bool:
        return True

    def define(self, frame: Frame) -> Curve:
        lr_batches = check_float("lr_batches", self.lr_batches, low=1e-6)
        lr_epochs = check_float("lr_epochs", self.lr_epochs, low=1e-6)
        clock = frame.clock
        warmup = frame.warmup
        clock.epoch_length("lr_epochs")  # refuses a stream, which has no epochs

        def at(k: int) -> float:
            update_term = 1 + (k / lr_batches) ** 2
            epoch_term = 1 + (clock.epoch(k) / lr_epochs) ** 2
            warmup_factor = 0.5 + 0.5 * k / warmup if k < warmup else 1
            return frame.peak * math.pow(update_term * epoch_term, -0.25) * warmup_factor

        return Curve(at)


@dataclass(frozen=True, kw_only=True)
class Step(Schedule):
    """Multiplies the rate by `gamma` after every `step_size`, as torch's `StepLR` does.

    Update k has the rate `peak * gamma^floor(k / step_size)`, where k counts the warmup too.

    >>> curve = Step(step_size=2, gamma=0.1).bind(6)
    >>> [round(curve(k), 3) for k in range(6)]
    [1.0, 1.0, 0.1, 0.1, 0.01, 0.01]
    """

    step_size: Duration = "34%"
    gamma: float = 0.1

    def define(self, frame: Frame) -> Curve:
        step_size = frame.clock.period("step_size", self.step_size)
        gamma = check_float("gamma", self.gamma, 0, 1)
        return Curve(
            lambda k: frame.peak * gamma ** (k // step_size),
            peak=frame.peak,
            marks=tuple((step_size * n, "drop") for n in range(1, MARKED_REPEATS + 1)),
        )


@dataclass(frozen=True, kw_only=True)
class MultiStep(Schedule):
    """Multiplies the rate by `gamma` at each of the `milestones`, as torch's `MultiStepLR` does.

    The rate is `peak * gamma^n` once n milestones are reached. They count from the run's start.

    >>> curve = MultiStep(milestones=[2, 3], gamma=0.1).bind(4)
    >>> [round(curve(k), 3) for k in range(4)]
    [1.0, 1.0, 0.1, 0.01]
    """

    milestones: Sequence[Duration] = ("50%", "75%")
    gamma: float = 0.1

    def define(self, frame: Frame) -> Curve:
        gamma = check_float("gamma", self.gamma, 0, 1)
        milestones = check_list("milestones", self.milestones)
        drops = [frame.clock.steps("milestones", milestone) for milestone in milestones]
        if drops != sorted(drops):
            raise InputError("milestones", f"must be in rising order, and they fall at {drops}")
        notes = []
        if drops[-1] >= frame.clock.total + frame.offset:
            notes.append(f"the run ends before the milestone at {milestones[-1]}")
        return Curve(
            lambda k: frame.peak * gamma ** bisect_right(drops, k),
            peak=frame.peak,
            marks=tuple((k, "drop") for k in drops),
            notes=tuple(notes),
        )


@dataclass(frozen=True, kw_only=True)
class Exponential(Schedule):
    """Multiplies the rate by `gamma` at every update, as torch's `ExponentialLR` does.

    Update k has the rate `peak * gamma^k`, where k counts the warmup too.

    >>> curve = Exponential(gamma=0.5).bind(4)
    >>> [round(curve(k), 3) for k in range(4)]
    [1.0, 0.5, 0.25, 0.125]
    """

    gamma: float = 0.995

    def define(self, frame: Frame) -> Curve:
        gamma = check_float("gamma", self.gamma, 0, 1)
        return Curve(lambda k: frame.peak * gamma**k, peak=frame.peak)
