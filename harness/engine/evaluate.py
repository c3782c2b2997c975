"""Score a model on a whole split, each example once."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from harness.engine.losses import checked, count_of
from harness.engine.modes import evaluating, saved_buffers
from harness.engine.task import Count, Task
from harness.engine.train_state import TrainState
from harness.engine.trainer import Trainer
from harness.engine.update import autocast
from harness.engine.world import World
from harness.errors import FullKeyError, join_names
from harness.system.tensors import local_shard

log = logging.getLogger(__name__)


class NotPerExample(FullKeyError):
    """A metric is neither a mean nor one value an example."""


class Tally:
    """Adds up one set's metrics, batch by batch, without waiting for the device."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.evaluators: dict[str, Any] = {}
        """Metrics of the whole set, such as torchmetrics', which the task updates itself."""
        self._rows: defaultdict[str, list[tuple[Tensor, int, Count]]] = defaultdict(list)

    def add(self, metrics: Mapping[str, Any], batch: Any, size: int) -> None:
        losses = count_of(self.task, batch)
        for name, value in metrics.items():
            if hasattr(value, "compute") and hasattr(value, "reset"):
                self.evaluators[name] = value
                continue
            value = torch.as_tensor(value).detach().float()
            if value.ndim and (len(value), value.numel()) != (size, size):
                raise NotPerExample(
                    "task",
                    f"the metric {name} has shape {tuple(value.shape)} for {size} examples. Return "
                    "a mean, one value an example, or a torchmetrics metric",
                )
            count = checked(self.task.metric_count(name, batch))
            if count is None:
                count = size if value.ndim or losses is None else losses
            self._rows[name].append((value.sum() if value.ndim else value * size, size, count))

    def means(self, world: World) -> dict[str, float]:
        own = {
            name: [(float(total), size, float(count) / size) for total, size, count in rows]
            for name, rows in self._rows.items()
        }
        ranks = world.gather(own)
        names = dict.fromkeys(name for rank in ranks for name in rank)
        return {
            name: _mean([row for rank in ranks for row in rank.get(name, ())]) for name in names
        }

    def computed(self, world: World) -> dict[str, float]:
        """The evaluators' values. torchmetrics gathers the ranks' states by itself."""
        if any(names != [*self.evaluators] for names in world.gather([*self.evaluators])):
            raise FullKeyError(
                "data.batch_size",
                "a metric of the whole set needs a validation example on each rank",
            )
        found: dict[str, float] = {}
        for name, evaluator in self.evaluators.items():
            members = evaluator.values() if hasattr(evaluator, "values") else [evaluator]
            if world.size > 1 and not all(getattr(m, "sync_on_compute", False) for m in members):
                cause = (
                    f"{name} would see one rank's examples. Use a torchmetrics metric that syncs"
                )
                raise FullKeyError("task", cause)
            result = evaluator.compute()
            for key, value in result.items() if isinstance(result, Mapping) else [(name, result)]:
                values = torch.as_tensor(value).flatten().tolist()
                found |= {
                    key if len(values) == 1 else f"{key}_{i}": float(v)
                    for i, v in enumerate(values)
                }
        return found

    def reset(self) -> None:
        for evaluator in self.evaluators.values():
            evaluator.reset()


def _mean(rows: list[tuple[float, int, float]]) -> float:
    """From each batch's (mean times size, size, count an example). Equal counts cancel exactly."""
    most = max(density for _, _, density in rows)
    counted = [(total, size, density / most) for total, size, density in rows if density]
    weight = sum(size * share for _, size, share in counted)
    return sum(total * share for total, _, share in counted) / weight if counted else math.nan


def score(
    train_state: TrainState,
    model: nn.Module,
    batches: Iterable[tuple[Any, int]],
    trainer: Trainer,
    world: World,
) -> dict[str, float]:
    """The task's metrics for `model`, over every rank's (batch, size) pairs: the same on all."""
    task, tally = train_state.task, Tally(train_state.task)
    if world.size > 1:
        world.broadcast([*saved_buffers(model).values(), *saved_buffers(train_state.held).values()])
    with (
        train_state.task_undisturbed(),
        evaluating(model),
        evaluating(train_state.held, train_state.held.parameters()),  # `loss` may move a teacher
        torch.no_grad(),
    ):
        in_step = train_state.shards.keeping_step() if train_state.shards else nullcontext()
        with autocast(trainer, world.device), in_step:
            for batch, size in batches:
                tally.add(task.metrics(model, batch), batch, size)
        means = tally.means(world) | tally.computed(world)
        tally.reset()
        summary = {name: float(value) for name, value in task.summarize(means).items()}
    first, *others = world.gather(summary)
    if apart := [n for n, v in first.items() if any(repr(own.get(n)) != repr(v) for own in others)]:
        _warn_of_ranks_apart(join_names(apart))
    return first


@cache
def _warn_of_ranks_apart(names: str) -> None:
    log.warning(
        "%s: the ranks differ, so this is of rank 0's examples alone. Use torchmetrics", names
    )


def all_finite(parameters: Iterable[Tensor]) -> bool:
    """Whether no weight is NaN or infinite."""
    inexact = (local_shard(p) for p in parameters if p.is_floating_point() or p.is_complex())
    return math.isfinite(nn.utils.get_total_norm([p for p in inexact if p.numel()], math.inf))
