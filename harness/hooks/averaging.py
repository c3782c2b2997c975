"""Evaluate averaged weights in place of the training ones.

Both hooks work on a copy of the model, so how often a run is evaluated can't change its training.
torch is imported inside the methods, since a config's hooks are checked before it loads.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from harness.engine.hook import BuiltIn, Hook
from harness.errors import FullKeyError, check_float, check_int

if TYPE_CHECKING:
    from torch import Tensor, nn

    from harness.engine.loop import Engine

_MOST_REFRESH_BATCHES = 10**6


class WeightAverage(Hook):
    """A hook that has a moving average of the weights evaluated, in place of the latest ones.

    The average is exponential, with Adam's correction for its start. `decay` is the share of it
    that each update keeps, and at 1 it is the plain mean over all updates. Batch norm's statistics
    are measured again for the averaged weights, on `refresh_batches` training batches.

    >>> hooks = {"average": WeightAverage(decay=0.999)}  # for harness.fit
    """

    shareable = True

    def __init__(self, decay: float = 0.99, refresh_batches: int = 20) -> None:
        self.decay = check_float("decay", decay, 0, 1)
        self.refresh_batches = _check_refresh_batches(refresh_batches)
        self._weights: list[Tensor] = []
        self._known_parameters: list[Tensor] = []
        self._averages: list[Tensor] = []
        self._total_weight = 0.0
        """The sum of `decay ** age` over the updates so far, by which the average is divided."""

    def on_fit_start(self, engine: Engine) -> None:
        from harness.hooks.clone import check_can_clone

        device = engine.world.device
        self._averages = [_at_least_float32(average.to(device)) for average in self._averages]
        check_can_clone(engine)

    def on_step_end(self, engine: Engine) -> None:
        import torch

        if engine.groups.parameters is not self._known_parameters:  # a hook may swap a layer
            self._known_parameters = engine.groups.parameters
            self._weights = _averageable(engine.model)
        weights = [_at_least_float32(weight.detach()) for weight in self._weights]
        if not self._averages:
            self._averages = [weight.clone() for weight in weights]
        self._total_weight = self._total_weight * self.decay + 1
        torch._foreach_lerp_(self._averages, weights, 1 / self._total_weight)

    def model_to_evaluate(self, engine: Engine, model: nn.Module) -> nn.Module:
        from harness.hooks.clone import clone_model, refresh_batch_norms

        if not self._averages:
            return model
        clone, _ = clone_model(model)
        for parameter, average in zip(_averageable(clone), self._averages, strict=True):
            parameter.detach().copy_(average)
        refresh_batch_norms(engine, clone, self.refresh_batches)
        return clone

    def state_dict(self) -> dict[str, Any]:
        return {"average": self._averages, "mass": self._total_weight}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._averages = list(state["average"])
        self._total_weight = state["mass"]


class ScheduleFreeWeights(BuiltIn):
    """A hook that switches a Schedule-Free optimizer between its train and eval modes.

    A run with such an optimizer needs it, and `optimizer=schedule_free` adds it. The run trains in
    train mode, and evaluates the weights of eval mode. Batch norm's statistics are measured again
    for those, on `refresh_batches` training batches.
    """

    shareable = True

    def __init__(self, refresh_batches: int = 20) -> None:
        self.refresh_batches = _check_refresh_batches(refresh_batches)

    def on_fit_start(self, engine: Engine) -> None:
        from harness.hooks.clone import check_can_clone

        optimizer: Any = engine.optimizer
        if not hasattr(optimizer, "train"):
            raise FullKeyError("hooks.schedule_free", "needs optimizer=schedule_free")
        for name, hook in engine.hooks.items():
            if isinstance(hook, WeightAverage):
                raise FullKeyError(f"hooks.{name}", "schedule_free evaluates an average of its own")
        optimizer.train()
        check_can_clone(engine)

    def after_new_groups(self, engine: Engine) -> None:
        optimizer: Any = engine.optimizer
        optimizer.train()  # each group has a mode of its own

    def model_to_evaluate(self, engine: Engine, model: nn.Module) -> nn.Module:
        from harness.hooks.clone import clone_model, refresh_batch_norms

        # Switching to eval mode and back loses bits, so the switch is made on a copy.
        clone, cloned_optimizer = clone_model(engine.model, engine.optimizer)
        cloned_optimizer.eval()
        refresh_batch_norms(engine, clone, self.refresh_batches)
        return clone


def _check_refresh_batches(value: int) -> int:
    return check_int("refresh_batches", value, 1, _MOST_REFRESH_BATCHES)


def _averageable(model: nn.Module) -> list[Tensor]:
    return [p for p in model.parameters() if p.is_floating_point() or p.is_complex()]


def _at_least_float32(weight: Tensor) -> Tensor:
    """In half precision, a small step towards a new weight would be rounded away."""
    return weight.float() if weight.element_size() < 4 else weight
