"""Evaluate averaged weights in place of the training ones.

Both hooks work on a copy of the model, so how often a run is evaluated can't change its training.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING, Any

from harness.engine.hook import Hook
from harness.errors import FullKeyError, number, whole

if TYPE_CHECKING:
    from torch import Tensor, nn

    from harness.engine.loop import Engine


class WeightAverage(Hook):
    """An exponential moving average of the weights, with Adam's correction for its start.

    At `decay` 1 it is the plain mean over all updates.
    """

    shareable = True

    def __init__(self, decay: float = 0.99, refresh_batches: int = 20) -> None:
        self.decay = number("decay", decay, 0, 1)
        self.refresh_batches = whole("refresh_batches", refresh_batches)
        self._average: list[Tensor] = []
        self._mass = 0.0

    def on_fit_start(self, engine: Engine) -> None:
        self._average = [weight.to(engine.world.device) for weight in self._average]

    def on_step_end(self, engine: Engine) -> None:
        import torch

        weights = [parameter.detach() for parameter in engine.updater.parameters]
        self._average = self._average or [weight.clone() for weight in weights]
        self._mass = self._mass * self.decay + 1
        torch._foreach_lerp_(self._average, weights, 1 / self._mass)

    def model_to_evaluate(self, engine: Engine, model: nn.Module) -> nn.Module:
        if not self._average:
            return model
        twin = copy.deepcopy(model)
        for parameter, average in zip(twin.parameters(), self._average, strict=True):
            parameter.detach().copy_(average)
        return _with_fresh_statistics(engine, twin, self.refresh_batches)

    def state_dict(self) -> dict[str, Any]:
        return {"average": self._average, "mass": self._mass}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._average, self._mass = list(state["average"]), state["mass"]


class ScheduleFreeWeights(Hook):
    """Keeps a Schedule-Free optimizer in train mode, and evaluates the weights of its eval mode."""

    shareable = True

    def __init__(self, refresh_batches: int = 20) -> None:
        self.refresh_batches = whole("refresh_batches", refresh_batches)

    def on_fit_start(self, engine: Engine) -> None:
        optimizer: Any = engine.optimizer
        if not hasattr(optimizer, "train"):
            raise FullKeyError("hooks.schedule_free", "needs optimizer=schedule_free")
        for name, hook in engine.hooks.items():
            if isinstance(hook, WeightAverage):
                raise FullKeyError(f"hooks.{name}", "schedule_free evaluates an average of its own")
        optimizer.train()

    def model_to_evaluate(self, engine: Engine, model: nn.Module) -> nn.Module:
        # Switching to eval mode and back loses bits, so the switch is made on a copy.
        optimizer: Any
        twin, optimizer = copy.deepcopy((engine.model, engine.optimizer))
        optimizer.eval()
        return _with_fresh_statistics(engine, twin, self.refresh_batches)


def _with_fresh_statistics(engine: Engine, model: nn.Module, batches: int) -> nn.Module:
    """Batch-norm statistics describe the training weights: measure them again for these."""
    import torch

    from harness.engine.layout import batch_norms
    from harness.engine.randomness import reseed

    norms = batch_norms(model)  # a frozen one keeps what it has
    if not norms:
        return model
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None  # a plain mean over the batches
    reseed(engine.seed, "refresh", device=engine.world.device)
    with torch.no_grad(), closing(engine.feed.train(0, None, engine.portion)) as updates:
        for update in islice(updates, batches):
            for batch, _ in update.pieces:
                engine.task.loss(model, batch)
    return model
