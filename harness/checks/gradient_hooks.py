"""The hooks that torch calls in a backward pass, such as those of a parameter's `register_hook`.

They change the gradients, and show neither in a state dict nor in the loss of the same update.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from harness.engine.train_state import TrainState

GRADIENT_HOOKS_OF = "the gradient hooks of "
"""This and a name, such as `model.head.weight`, are the place of those hooks."""


def count_gradient_hooks(state: TrainState) -> dict[str, int]:
    """Return the number of hooks on each module or parameter that has any, by their place."""
    counts = {}
    for holder, name in _holders(state).items():
        count = len(_hook_ids(holder))
        if count:
            counts[GRADIENT_HOOKS_OF + name] = count
    return counts


@contextmanager
def preserve_gradient_hooks(state: TrainState) -> Iterator[None]:
    """Remove the hooks that are registered inside, by code whose own state is put back too.

    A layer that registers a hook in its first pass would otherwise gain one in every trial.
    """
    hook_ids = {holder: _hook_ids(holder) for holder in _holders(state)}
    attribute_names = {holder: set(vars(holder)) for holder in hook_ids}
    try:
        yield
    finally:
        # An attribute that is left behind may tell the code that it need not register them again.
        if all(set(vars(holder)) <= names for holder, names in attribute_names.items()):
            for holder, earlier_ids in hook_ids.items():
                for registry in _registries(holder):
                    for hook_id in registry.keys() - earlier_ids:
                        del registry[hook_id]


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
