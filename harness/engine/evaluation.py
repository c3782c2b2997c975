"""Score a model on a whole split, each example once, without disturbing training."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from harness.engine.exchange import GradientExchange
from harness.engine.feed import BatchSplit, Feed
from harness.engine.metrics import MetricAccumulator
from harness.engine.precision import autocast
from harness.engine.randomness import reseed
from harness.engine.train_state import TrainState
from harness.engine.trainer import Trainer
from harness.engine.world import World
from harness.errors import join_names

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True, eq=False)
class Evaluator:
    """Computes the task's metrics for a model. Every rank must call it, and all get one result."""

    train_state: TrainState
    feed: Feed
    batch_split: BatchSplit
    trainer: Trainer
    world: World
    exchange: GradientExchange
    seed: int
    _warned_of: set[str] = field(default_factory=set, init=False)

    def score_split(self, model: nn.Module, split: str) -> dict[str, float]:
        """Return the metrics on one split, under names such as `val_loss`."""
        # Each rank scores other examples, so a task that draws noise must draw other noise.
        position = (split, self.world.rank) if self.world.rank else (split,)
        reseed(self.seed, *position, device=self.world.device)
        with closing(self.feed.evaluate(split, self.batch_split)) as batches:
            metrics = self.score_batches(model, batches)
        return {f"{split}_{name}": value for name, value in metrics.items()}

    def score_batches(
        self, model: nn.Module, batches: Iterable[tuple[Any, int]]
    ) -> dict[str, float]:
        """Return the metrics over every rank's batches. Each batch comes with its size."""
        state = self.train_state
        if self.world.size > 1:  # rank 0's buffers are the ones that get saved
            self.world.broadcast(state.buffers(model))

        accumulator = MetricAccumulator(state.task)
        with (
            state.task_state.undo_loss_effects(),
            state.model_attributes.undo_counting(model),
            state.eval_mode(model),
            state.task_in_eval_mode(),
            torch.no_grad(),
        ):
            with autocast(self.trainer, self.world.device), self.exchange.unequal_passes():
                for batch, size in batches:
                    accumulator.add(state.task.metrics(model, batch), batch, size)
            means = accumulator.means(self.world) | accumulator.set_metrics(self.world)
            accumulator.reset()
            metrics = {name: float(value) for name, value in state.task.summarize(means).items()}
        return self._agree_on(metrics)

    def _agree_on(self, metrics: dict[str, float]) -> dict[str, float]:
        """Return rank 0's metrics. They differ only if `summarize` uses what a rank has kept."""
        first, *others = self.world.gather(metrics)
        differing = []
        for name, value in first.items():
            # By `repr`, NaN equals itself.
            if any(repr(other.get(name)) != repr(value) for other in others):
                differing.append(name)
        if not self._warned_of.issuperset(differing):
            self._warned_of.update(differing)
            log.warning(
                "%s: the ranks differ, so this is of rank 0's examples alone. Use torchmetrics",
                join_names(differing),
            )
        return first
