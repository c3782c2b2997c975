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
        self._resting: set[int] = set()
        """The places of the weights that have never moved, as those under an adapter. The average
        of each is a lazy copy of it, which takes neither memory nor time."""
        self._total_weight = 0.0
        """The sum of `decay ** age` over the updates so far, by which the average is divided."""

    def on_fit_start(self, engine: Engine) -> None:
        from harness.hooks.clone import check_can_clone

        check_can_clone(engine)

    def on_step_end(self, engine: Engine) -> None:
        import torch

        from harness.system.copy_on_write import shares_memory

        if engine.groups.parameters is not self._known_parameters:  # a hook may swap a layer
            self._known_parameters = engine.groups.parameters
            self._pair_with_weights(engine.model)
        for place in list(self._resting):
            if not shares_memory(self._weights[place], self._averages[place]):
                self._resting.remove(place)
                self._averages[place] = _at_least_float32(self._averages[place]).clone()

        moving = [place for place in range(len(self._weights)) if place not in self._resting]
        weights = [_at_least_float32(self._weights[place].detach()) for place in moving]
        averages = [self._averages[place] for place in moving]
        self._total_weight = self._total_weight * self.decay + 1
        if moving:
            torch._foreach_lerp_(averages, weights, 1 / self._total_weight)

    def model_to_evaluate(self, engine: Engine, model: nn.Module) -> nn.Module:
        from harness.hooks.clone import clone_model, refresh_batch_norms
        from harness.system.copy_on_write import shares_memory

        if not self._averages:
            return model
        clone, _ = clone_model(model)
        for parameter, average in zip(_averageable(clone), self._averages, strict=True):
            if not shares_memory(parameter, average):
                parameter.detach().copy_(average)
        refresh_batch_norms(engine, clone, self.refresh_batches)
        return clone

    def state_dict(self) -> dict[str, Any]:
        from harness.system.copy_on_write import has_changed

        averages = list(self._averages)
        for place, weight in enumerate(self._weights):
            if place in self._resting or weight.requires_grad:
                continue
            # A checkpoint has the weight already, and its float32 form would be stored beside it.
            if not has_changed(_at_least_float32(weight), averages[place]):
                averages[place] = weight.detach()
        return {"average": averages, "mass": self._total_weight}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._averages = list(state["average"])
        self._total_weight = state["mass"]
        self._weights = []
        self._known_parameters = []

    def _pair_with_weights(self, model: nn.Module) -> None:
        """Give each weight an average on its device: the one that it had, or else its own value."""
        from harness.system.copy_on_write import has_changed, is_unwritten, lazy_copy

        self._weights = _averageable(model)
        earlier = self._averages or self._weights
        self._averages = []
        self._resting = set()
        for place, (weight, average) in enumerate(zip(self._weights, earlier, strict=True)):
            average = average.detach()
            if is_unwritten(weight) and not has_changed(weight.to(average.dtype), average):
                self._resting.add(place)
                self._averages.append(lazy_copy(weight))
            else:
                self._averages.append(_at_least_float32(average).to(weight.device, copy=True))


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
