"""Find out whether splitting a batch changes a task's loss or metrics.

A few examples are scored together, and then one at a time. If the task says rightly what each of
its figures is a mean over, the two agree.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.checks.rounding import full_precision_tolerance, has_half_weights
from harness.checks.samples import Sample
from harness.engine.losses import named_losses
from harness.engine.metrics import MetricAccumulator, MetricShapeError
from harness.engine.randomness import reseed
from harness.engine.train_state import TrainState
from harness.engine.world import World
from harness.system.nested import map_nested

log = logging.getLogger(__name__)

_Compute = Callable[[Any], Mapping[str, Any]]
"""Takes a batch, and returns figures by name."""

_TOLERANCE_IN_HALF_PRECISION = 0.05
"""Batches of other sizes take other kernels, so they differ more than a repeated loss does."""


def select_rows(sample: Sample, rows: slice) -> Any:
    """Return a copy of some of a batch's examples."""

    def has_a_row_an_example(value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.ndim > 0 and len(value) == sample.size
        return isinstance(value, list) and len(value) == sample.size and isinstance(value[0], str)

    def select(value: Any) -> Any:
        return value[rows].clone() if isinstance(value, Tensor) else value[rows]

    return map_nested(sample.batch, select, has_a_row_an_example)


def loss_survives_split(state: TrainState, sample: Sample) -> bool | None:
    """Return whether the loss is the same together and apart, or None if that can't be measured.

    Call this in a trial.
    """
    losses = partial(_losses, state)
    try:
        together = _means(state, sample, losses, sample.size, seed=0)["loss"]
        reseeded = _means(state, sample, losses, sample.size, seed=1)["loss"]
        apart = _means(state, sample, losses, 1, seed=0)["loss"]
    except Exception:  # not every batch can be split from outside, nor run with one example
        return None
    if together != reseeded:
        return None
    return math.isclose(together, apart, rel_tol=_tolerance(state), abs_tol=1e-6)


def warn_if_loss_depends_on_split(
    state: TrainState,
    samples: Sequence[Sample],
    key: str = "task",
    loss: Callable[[Any], Any] | None = None,
) -> None:
    """Warn if micro-batches or ranks would change the update. Call this in a trial.

    `loss` takes a batch, and stands in for the task's. `key` is the setting that names it.
    """
    compute = (lambda batch: named_losses(loss(batch))) if loss else partial(_losses, state)
    difference = _first_difference(state, samples, compute)
    if difference:
        log.warning(
            "%s: %s, so micro-batches and ranks change the update. If it is a mean over "
            "something other than examples, return their number from the task's "
            "loss_count(batch). A loss that compares examples always depends on the cut",
            key,
            difference,
        )


def warn_if_metrics_depend_on_split(state: TrainState, sample: Sample) -> None:
    """Warn of each metric that would depend on the batch size. Call this in a trial."""
    differences = _differences(state, sample, lambda batch: state.task.metrics(state.model, batch))
    for name, difference in differences.items():
        log.warning(
            "task: %s, so val_%s depends on the batch size. Say what it is a mean over, in "
            "loss_count or metric_count, or return a torchmetrics metric",
            difference,
            name,
        )


def _losses(state: TrainState, batch: Any) -> dict[str, Tensor]:
    return named_losses(state.task.loss(state.model, batch))


def _first_difference(
    state: TrainState, samples: Sequence[Sample], compute: _Compute
) -> str | None:
    for sample in samples:
        differences = _differences(state, sample, compute)
        if differences:
            return next(iter(differences.values()))
    return None


def _differences(state: TrainState, sample: Sample, compute: _Compute) -> dict[str, str]:
    """Return a phrase on each figure that differs between the examples together and apart."""
    tolerance = _tolerance(state)
    try:
        together = _means(state, sample, compute, sample.size, seed=0)
        apart = _means(state, sample, compute, 1, seed=0)
        differing = []
        for name, value in together.items():
            if not math.isclose(value, apart.get(name, value), rel_tol=tolerance, abs_tol=1e-6):
                differing.append(name)
        if not differing:
            return {}
        reseeded = _means(state, sample, compute, sample.size, seed=1)
    except MetricShapeError:
        raise
    except Exception:  # not every batch can be split from outside, nor run with one example
        return {}

    phrases = {}
    for name in differing:
        if together[name] == reseeded.get(name):  # or else the figure is random, or NaN
            phrases[name] = (
                f"the {name} of {sample.size} examples is {together[name]:.4g} together "
                f"and {apart[name]:.4g} one at a time"
            )
    return phrases


def _means(
    state: TrainState, sample: Sample, compute: _Compute, batch_size: int, seed: int
) -> dict[str, float]:
    """Return the figures' means over the sample, when it is scored in batches of that size."""
    accumulator = MetricAccumulator(state.task)
    reseed("cutting", seed, device=state.device)
    try:
        for start in range(0, sample.size, batch_size):
            batch = select_rows(sample, slice(start, start + batch_size))
            with state.task_state.preserve():
                accumulator.add(compute(batch), batch, batch_size)
        return accumulator.means(World(state.device))
    finally:
        accumulator.reset()


def _tolerance(state: TrainState) -> float:
    if has_half_weights(state) or torch.is_autocast_enabled(state.device.type):
        return _TOLERANCE_IN_HALF_PRECISION
    return full_precision_tolerance(state)
