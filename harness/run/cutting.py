"""Find out, on a few examples, whether cutting a batch changes a task's figures."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from harness.engine.evaluate import NotPerExample, Tally
from harness.engine.learner import Learner
from harness.engine.losses import named_losses
from harness.engine.nested import mapped
from harness.engine.randomness import reseed
from harness.engine.world import World

log = logging.getLogger(__name__)


def rows(batch: Any, size: int, cut: slice) -> Any:
    """A copy of some of a batch's examples."""

    def is_column(value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.ndim > 0 and len(value) == size
        return isinstance(value, list) and len(value) == size and isinstance(value[0], str)

    return mapped(batch, lambda v: v[cut].clone() if isinstance(v, Tensor) else v[cut], is_column)


def check_cutting(learner: Learner, batch: Any, size: int, training_is_cut: bool) -> None:
    """Call it in eval mode. It compares the examples together with each one alone."""
    task, model = learner.task, learner.model
    exact = all(p.element_size() >= 4 for p in model.parameters() if p.is_floating_point())
    exact = exact and not torch.is_autocast_enabled(learner.device.type)

    def apart(compute: Callable[[Any], Mapping[str, Any]]) -> dict[str, str]:
        def means(seed: int, step: int) -> dict[str, float]:
            tally = Tally(task)
            reseed("cutting", seed, device=learner.device)
            try:
                for start in range(0, size, step):
                    piece = rows(batch, size, slice(start, start + step))
                    with learner.task_undisturbed(wholly=True):
                        tally.add(compute(piece), piece, step)
                return tally.means(World(learner.device))
            finally:
                tally.reset()

        try:
            whole, again, cut = means(0, size), means(1, size), means(0, 1)
        except Exception as error:  # not every batch can be cut from outside, nor run with one row
            if isinstance(error, NotPerExample):
                raise
            return {}
        return {
            name: f"{value:.4g} together and {cut[name]:.4g} one at a time"
            for name, value in whole.items()
            if value == again.get(name)  # or else it is random, or NaN
            and not math.isclose(
                value, cut.get(name, value), rel_tol=1e-3 if exact else 0.05, abs_tol=1e-6
            )
        }

    if training_is_cut and (found := apart(lambda b: named_losses(task.loss(model, b)))):
        name, values = next(iter(found.items()))
        log.warning(
            "task: the %s of %d examples is %s, so micro-batches and ranks change the update. If "
            "it is a mean over something other than examples, return their number from the task's "
            "loss_count(batch). A loss that compares examples always depends on the cut",
            *(name, size, values),
        )
    for name, values in apart(lambda piece: task.metrics(model, piece)).items():
        log.warning(
            "task: the %s of %d examples is %s, so val_%s depends on the batch size. Say what it "
            "is a mean over, in loss_count or metric_count, or return a torchmetrics metric",
            *(name, size, values, name),
        )
