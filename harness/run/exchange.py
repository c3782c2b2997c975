"""Choose, before training, how a run's ranks exchange their gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import nn

from harness.checks.ownership import is_users
from harness.distributed.all_reduce import AllReduceExchange
from harness.distributed.ddp import DDPExchange, announce_no_ddp
from harness.engine.exchange import GradientExchange
from harness.engine.hook import Hook
from harness.engine.step import Objective
from harness.engine.train_state import TrainState
from harness.run.components import Components
from harness.store import migrate
from harness.store.schema import Config, defaults_format

Embedding = nn.Embedding | nn.EmbeddingBag


def choose_exchange(
    components: Components, objectives: Sequence[Objective], hooks: Mapping[str, Hook]
) -> GradientExchange:
    """Return the exchange for training, which is DDP's wherever ranks each hold the whole model.

    The choice follows from the config and the model as it is built. So it is the same on every
    rank, and after a resume.
    """
    world = components.world
    if world.size == 1 or components.is_sharded:
        return components.exchange
    embeddings = _embeddings(components.train_state)
    rescaled_tables = [layer.weight for layer in embeddings.values() if layer.max_norm]
    reason = _reason_against_ddp(components.plan.config, embeddings)
    if reason:
        announce_no_ddp(reason)
        return AllReduceExchange(world, rescaled_tables)

    # The user's code may keep an update's `.grad` without a copy, as it can in a plain loop.
    optimizers = [objective.groups.optimizer for objective in objectives]
    may_keep_gradients = any(is_users(part) for part in [*optimizers, *hooks.values()])
    return DDPExchange(world, rescaled_tables, shares_memory=not may_keep_gradients)


def _embeddings(state: TrainState) -> dict[str, Embedding]:
    modules = [*state.model.named_modules(), *state.task_modules.named_modules(prefix="task")]
    return {name: module for name, module in modules if isinstance(module, Embedding)}


def _reason_against_ddp(config: Config, embeddings: Mapping[str, Embedding]) -> str | None:
    if not migrate.exchanges_with_ddp(defaults_format(config)):
        return "an earlier version began this run that way, and DDP's sums round differently"
    for name, embedding in embeddings.items():
        if embedding.sparse:  # NCCL can't sum them, and DDP needs one from every rank each time
            return f"the embedding {name or 'that is the model'} has sparse gradients"
    return None
