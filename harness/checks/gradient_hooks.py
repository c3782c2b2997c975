"""The hooks that torch calls in a backward pass, such as those of a parameter's `register_hook`.

They change the gradients, and show neither in a state dict nor in the loss of the same update.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from harness.engine.train_state import TrainState
from harness.errors import FullKeyError

GRADIENT_HOOKS_OF = "the gradient hooks of "
"""This and a name, such as `model.head.weight`, are the place of those hooks."""


class _StandIn:
    """Holds a hook that was registered in a trial, until the code registers that hook again.

    Whether it will depends on where the code notes that it has one. A module's attribute is put
    back after a trial, and a global variable is not. Either way the run must have the hook once.
    """

    def __init__(self, registry: dict[int, Any], hook_id: int, holder_name: str) -> None:
        self._registry = registry
        self._hook_id = hook_id
        self._hook = registry[hook_id]
        self._holder_name = holder_name
        self._is_replaced = False
        self._has_acted = False

    def __call__(self, *arguments: Any) -> Any:
        if self.is_needed():
            self._has_acted = True
            return self._hook(*arguments)
        if self._has_acted:
            raise FullKeyError(
                self._holder_name,
                "has had a gradient hook too early, since the checks before training made the "
                "forward pass that registers it. Register it in __init__, or in a hook's "
                "on_fit_start, and let the gradient hook itself decide when it acts",
            )
        return None

    def is_needed(self) -> bool:
        """Return whether the code has still not registered the hook again."""
        self.give_way_if_replaced()
        return not self._is_replaced

    def give_way_if_replaced(self) -> None:
        """Stop acting if the hook is there again. That lasts, even if the new one is removed."""
        for hook_id, hook in self._registry.items():
            if hook_id > self._hook_id and self.stands_for(hook):
                self._is_replaced = True

    def stands_for(self, hook: object) -> bool:
        """Return whether `hook` has the same code. A closure is a new object in each pass."""
        return _code_of(hook) == _code_of(self._hook)


def count_gradient_hooks(state: TrainState) -> dict[str, int]:
    """Return the number of hooks on each module or parameter that has any, by their place."""
    counts: Counter[str] = Counter()
    for holder, name in _holders(state).items():
        for registry in _registries(holder):
            for hook in registry.values():
                if not isinstance(hook, _StandIn) or hook.is_needed():
                    counts[GRADIENT_HOOKS_OF + name] += 1
    return dict(counts)


@contextmanager
def preserve_gradient_hooks(state: TrainState) -> Iterator[None]:
    """Keep the hooks that are registered inside from acting beside those of the run itself.

    A layer that registers a hook in its first pass would otherwise gain one in every trial.
    """
    names = _holders(state)
    earlier_ids = {holder: _hook_ids(holder) for holder in names}
    try:
        yield
    finally:
        for holder, name in names.items():
            for registry in _registries(holder):
                _withdraw(registry, registry.keys() - earlier_ids[holder], name)


def _withdraw(registry: dict[int, Any], new_ids: set[int], holder_name: str) -> None:
    """Put a stand-in in the place of each new hook, or remove the hook if it has one already."""
    stand_ins = [hook for hook in registry.values() if isinstance(hook, _StandIn)]
    for stand_in in stand_ins:
        stand_in.give_way_if_replaced()
    for hook_id in new_ids:
        hook = registry[hook_id]
        if isinstance(hook, _StandIn):  # from a trial within this one
            continue
        if any(stand_in.stands_for(hook) for stand_in in stand_ins):
            del registry[hook_id]
        else:
            registry[hook_id] = _StandIn(registry, hook_id, holder_name)


def _code_of(hook: object) -> object:
    return getattr(hook, "__code__", type(hook))


def _holders(state: TrainState) -> dict[nn.Module | Tensor, str]:
    """Return the modules and parameters of the model and the task, each with its name."""
    holders: dict[nn.Module | Tensor, str] = {}
    for root, container in (("model", state.model), ("task", state.task_modules)):
        for name, holder in [*container.named_modules(), *container.named_parameters()]:
            holders[holder] = f"{root}.{name}" if name else root
    return holders


def _hook_ids(holder: nn.Module | Tensor) -> set[int]:
    return set().union(*_registries(holder))


def _registries(holder: nn.Module | Tensor) -> list[dict[int, Any]]:
    """Return the dicts in which torch keeps the hooks, by their ids. It has no public way."""
    registries: list[Any] = [holder._backward_hooks]
    if isinstance(holder, nn.Module):
        registries.append(holder._backward_pre_hooks)
    else:
        registries.append(holder._post_accumulate_grad_hooks)
    return [registry for registry in registries if registry]
