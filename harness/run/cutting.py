"""Find out, on a few examples, whether cutting a batch changes a task's figures."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.engine.evaluate import NotPerExample, Tally
from harness.engine.losses import named_losses
from harness.engine.randomness import reseed
from harness.engine.train_state import TrainState
from harness.engine.world import World
from harness.system.nested import map_nested
from harness.tasks.supervised import Supervised

log = logging.getLogger(__name__)

Sample = tuple[Any, int]
"""A batch, and the number of its examples."""


def rows(batch: Any, size: int, cut: slice) -> Any:
    """A copy of some of a batch's examples."""

    def is_column(value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.ndim > 0 and len(value) == size
        return isinstance(value, list) and len(value) == size and isinstance(value[0], str)

    return map_nested(
        batch, lambda v: v[cut].clone() if isinstance(v, Tensor) else v[cut], is_column
    )


def check_cutting(train_state: TrainState, validated: Sample, trained: Sequence[Sample]) -> None:
    """Call it in eval mode. It compares some examples together with each one alone."""
    task, model = train_state.task, train_state.model

    def losses_apart(samples: Sequence[Sample]) -> str | None:
        found = (
            _apart(train_state, *own, lambda b: named_losses(task.loss(model, b)))
            for own in samples
        )
        return next((text for own in found for text in own.values()), None)

    # A subclass's own loss may be a mean over examples, where its parent's is over targets.
    owners = [
        getattr(method, "__module__", "").startswith("harness.")
        for method in (type(task).loss, type(task).loss_count)
    ]
    if (
        isinstance(task, Supervised)
        and owners == [False, True]
        and losses_apart(trained or [validated])
    ):
        vars(task).update(_harness_counts=False)
        vars(task).update(_harness_counts=bool(losses_apart(trained or [validated])))
    if text := losses_apart(trained):
        log.warning(
            "task: %s, so micro-batches and ranks change the update. If it is a mean over "
            "something other than examples, return their number from the task's "
            "loss_count(batch). A loss that compares examples always depends on the cut",
            text,
        )
    for name, text in _apart(
        train_state, *validated, lambda piece: task.metrics(model, piece)
    ).items():
        log.warning(
            "task: %s, so val_%s depends on the batch size. Say what it is a mean over, in "
            "loss_count or metric_count, or return a torchmetrics metric",
            *(text, name),
        )


def _apart(
    train_state: TrainState, batch: Any, size: int, compute: Callable[[Any], Mapping[str, Any]]
) -> dict[str, str]:
    """A phrase on each figure that differs."""
    exact = all(
        p.element_size() >= 4 for p in train_state.model.parameters() if p.is_floating_point()
    )
    exact = exact and not torch.is_autocast_enabled(train_state.device.type)

    def means(seed: int, step: int) -> dict[str, float]:
        tally = Tally(train_state.task)
        reseed("cutting", seed, device=train_state.device)
        try:
            for start in range(0, size, step):
                piece = rows(batch, size, slice(start, start + step))
                with train_state.task_undisturbed(wholly=True):
                    tally.add(compute(piece), piece, step)
            return tally.means(World(train_state.device))
        finally:
            tally.reset()

    try:
        whole, cut = means(0, size), means(0, 1)
        tolerance = 0.05 if not exact else 1e-4 if train_state.device.type == "cpu" else 2e-3
        differing = {
            n: v
            for n, v in whole.items()
            if not math.isclose(v, cut.get(n, v), rel_tol=tolerance, abs_tol=1e-6)
        }
        again = means(1, size) if differing else {}
    except Exception as error:  # not every batch can be cut from outside, nor run with one row
        if isinstance(error, NotPerExample):
            raise
        return {}
    return {
        name: f"the {name} of {size} examples is {value:.4g} together "
        f"and {cut[name]:.4g} one at a time"
        for name, value in differing.items()
        if value == again.get(name)  # or else it is random, or NaN
    }
