"""Refuse, by name, what can't be combined with `trainer.shard`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn, optim
from torch.distributed.tensor import DTensor

from harness.checks.hooks import runs_on_rank0_alone
from harness.config.plan import Plan
from harness.distributed.fsdp import ShardedExchange
from harness.distributed.paths import cannot_shard
from harness.engine.hook import Hook, Listeners
from harness.engine.train_state import TrainState
from harness.errors import join_names
from harness.hooks import ScheduleFreeWeights, WeightAverage
from harness.models.pretrained import Pretrained

_ELEMENTWISE_OPTIMIZERS = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Adagrad,
    optim.Adadelta,
)
"""Each updates an element from that element's gradient alone, so a shard is enough for it."""


def check_plan_can_shard(plan: Plan, pretrained: Pretrained | None) -> None:
    """Refuse the settings that don't work on shards."""
    if plan.objects:
        raise cannot_shard(
            "harness.fit, whose optimizer is built before the model is sharded. Use a config"
        )
    if plan.trainer.precision == "fp16":
        raise cannot_shard("trainer.precision=fp16. Use bf16")
    if plan.trainer.compile:
        raise cannot_shard("trainer.compile")
    if pretrained and pretrained.stores_frozen_once:
        raise cannot_shard("model.lora")


def check_model_can_shard(model: nn.Module) -> None:
    """Refuse a model that FSDP2 can't divide, or would train wrongly."""
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise cannot_shard(f"the lazy parameter {name}. Give its layer a size")
        if parameter.ndim == 0:
            raise cannot_shard(
                f"the parameter {name}, which has no dimension to divide. Give it the shape (1,)"
            )
    for name, module in model.named_modules():
        if getattr(module, "sparse", False) is True or getattr(module, "max_norm", None):
            raise cannot_shard(f"the embedding {name}, which is sparse or has a max_norm")
    if isinstance(model, torch.jit.ScriptModule) or hasattr(model, "_orig_mod"):
        raise cannot_shard("a model that is compiled already")


def check_training_can_shard(
    state: TrainState, optimizer: optim.Optimizer, hooks: Mapping[str, Hook]
) -> None:
    """Refuse the hooks, optimizers and tasks that need whole weights."""
    for name, hook in hooks.items():
        if isinstance(hook, WeightAverage | ScheduleFreeWeights):
            raise cannot_shard(f"hooks.{name}, which evaluates a copy of the model")
    if type(optimizer) not in _ELEMENTWISE_OPTIMIZERS:
        supported = ", ".join(kind.__name__ for kind in _ELEMENTWISE_OPTIMIZERS)
        raise cannot_shard(
            f"the optimizer {type(optimizer).__name__}. These work on shards: torch's {supported}"
        )
    unsharded = []
    for name, parameter in state.parameters().items():
        if parameter.requires_grad and not isinstance(parameter, DTensor):
            unsharded.append(name)
    if unsharded:
        names = join_names(unsharded)
        raise cannot_shard(
            f"a task that has parameters to train ({names}). Move them into the model"
        )


def guard_rank0_hooks(
    listeners: Listeners, hooks: Mapping[str, Hook], exchange: ShardedExchange
) -> None:
    """Wrap the hooks of rank 0 alone, so that one that calls the model is refused.

    It would otherwise wait for ever for the other ranks' shards.
    """

    def guarded(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with exchange.forbid_passes(f"hooks.{name}, which calls the model on rank 0 alone"):
                return method(*arguments)

        return call

    for methods in listeners.values():
        for name, method in methods.items():
            if runs_on_rank0_alone(hooks[name]):
                methods[name] = guarded(name, method)
