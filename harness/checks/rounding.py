"""Decide whether two losses, or two gradients' norms, differ by more than rounding."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.engine.train_state import TrainState
    from harness.engine.trainer import Trainer

# The relative gap between two losses that rounding can explain.
_ROUNDING_ON_CPU = 1e-4
_ROUNDING_ON_DEVICE = 2e-3
"""TF32 has ten bits, and some kernels add in an order that varies."""
_ROUNDING_IN_HALF_PRECISION = 2e-2
# The same for the norms of two gradients.
_GRADIENT_ROUNDING_ON_CPU = 2e-3
"""Another number of threads moves the norm of a ResNet-20's gradient by up to 2e-4."""
_GRADIENT_ROUNDING_OTHERWISE = 5e-2
_SMALLEST_SCALE = 0.1
"""A loss near 0 is a difference of larger numbers, and has their rounding error."""


def rounding_tolerance(state: TrainState, trainer: Trainer) -> float:
    """Return the relative gap between two of this run's losses that rounding can explain."""
    if _uses_half_precision(state, trainer):
        return _ROUNDING_IN_HALF_PRECISION
    return full_precision_tolerance(state)


def gradient_tolerance(state: TrainState, trainer: Trainer) -> float:
    """Return the relative gap between the norms of two gradients that rounding can explain."""
    if state.device.type == "cpu" and not _uses_half_precision(state, trainer):
        return _GRADIENT_ROUNDING_ON_CPU
    return _GRADIENT_ROUNDING_OTHERWISE


def full_precision_tolerance(state: TrainState) -> float:
    """Return the relative gap that rounding can explain in float32, on this run's device."""
    return _ROUNDING_ON_CPU if state.device.type == "cpu" else _ROUNDING_ON_DEVICE


def has_half_weights(state: TrainState) -> bool:
    """Return whether any of the model's weights is in half precision."""
    weights = [p for p in state.model.parameters() if p.is_floating_point()]
    return any(weight.element_size() < 4 for weight in weights)


def agree(first: float, second: float, tolerance: float) -> bool:
    """Return whether two losses differ by no more than rounding. NaN agrees with NaN."""
    if math.isnan(first) or math.isnan(second):
        return math.isnan(first) and math.isnan(second)
    return math.isclose(first, second, rel_tol=tolerance, abs_tol=tolerance * _SMALLEST_SCALE)


def _uses_half_precision(state: TrainState, trainer: Trainer) -> bool:
    return trainer.precision != "fp32" or has_half_weights(state)
