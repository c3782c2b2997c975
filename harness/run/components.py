"""Build a plan's data, task and model, on their device. That is all that an evaluation needs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from harness.checks.lightning import refuse_lightning_module
from harness.checks.probes import Probes, findings_from_data
from harness.checks.samples import Samples
from harness.checks.task import check_task
from harness.checks.train_state import inspect_train_state
from harness.config.plan import Plan
from harness.data.seen_rows import History
from harness.data.workers import keeping_workers
from harness.distributed.ranks import init_distributed
from harness.distributed.world import DistributedWorld
from harness.engine.evaluation import Evaluator
from harness.engine.exchange import GradientExchange
from harness.engine.feed import BatchSplit, Feed
from harness.engine.randomness import preserve_generators, reseed
from harness.engine.task import set_findings
from harness.engine.train_state import TrainState
from harness.engine.world import World
from harness.errors import prefix_keys
from harness.models.pretrained import Pretrained
from harness.run.data import load_data
from harness.run.placement import place_model
from harness.run.saved import init_from
from harness.run.torch_settings import torch_settings, warn_of_ineffective_settings
from harness.store import migrate
from harness.store.schema import DataInfo, defaults_format
from harness.system.process import hand_memory_back
from harness.tasks import Automatic

LoadWeights = Callable[[nn.Module], None]


@dataclass(frozen=True, kw_only=True)
class Components:
    """A run's data, task and model, with what was found out about them in the task's findings."""

    plan: Plan
    world: World
    feed: Feed
    info: DataInfo
    """What is known of the data. For a branch, the shapes are those of its parent's model."""
    samples: Samples
    probes: Probes
    pretrained: Pretrained | None
    train_state: TrainState
    exchange: GradientExchange
    """That of the shards, if there are any. Otherwise `run.exchange` chooses one for training."""
    is_sharded: bool
    batch_split: BatchSplit
    evaluator: Evaluator


@contextmanager
def build_components(
    plan: Plan,
    slot: int = 0,
    scratch: Path | None = None,
    *,
    base_folder: Path | None = None,
    trained_on: DataInfo | None = None,
    load_weights: LoadWeights | None = None,
    recorded: Mapping[str, Any] | None = None,
    history: History | None = None,
) -> Iterator[Components]:
    """Join the ranks, apply the plan's settings of torch, and yield the components.

    Args:
        slot: Which of the machine's devices to take.
        scratch: Where the jobs of a sweep share decoded data.
        base_folder: The `base/` of the run whose state will be loaded, if there is one. Without
            it, the model starts from the weights of the plan's `init_from`.
        trained_on: The data that gives the model its shapes, if not the plan's.
        load_weights: Gives the model other weights than those that it is built with.
        recorded: The stored findings to keep to, unless the run begins now.
        history: Which rows the weights that will be loaded have seen.
    """
    if not base_folder and plan.origin and not plan.parent:
        load_weights = partial(init_from, str(plan.origin))
    with torch_settings(plan.trainer), init_distributed(plan.trainer.device, slot) as world:
        warn_of_ineffective_settings(plan.trainer, world)
        # The generators are put back for a script that calls `fit`.
        with preserve_generators(world.device), keeping_workers():
            yield _build(
                plan, world, scratch, base_folder, trained_on, load_weights, recorded, history
            )


def _build(
    plan: Plan,
    world: World,
    scratch: Path | None,
    base_folder: Path | None,
    trained_on: DataInfo | None,
    load_weights: LoadWeights | None,
    recorded: Mapping[str, Any] | None,
    history: History | None,
) -> Components:
    trainer = plan.trainer
    reseed(plan.seed, "task", device=world.device)
    task = plan.task()
    pretrained = plan.pretrained(base_folder)
    feed = load_data(plan, pretrained, world.device, scratch, task, history)
    info = _with_parents_shapes(feed.info, plan)
    if isinstance(task, Automatic):
        with prefix_keys("task"):
            task = task.for_targets(info.targets)
    check_task(task, info)
    set_findings(task, findings_from_data(task, trained_on or info, world.device))
    samples = Samples(feed, trainer, plan.source.first_batch_size(plan.seed))

    is_sharded = bool(trainer.shard) and world.size > 1
    if is_sharded:
        hand_memory_back()
    reseed(plan.seed, "model", device=world.device)
    model_info = trained_on or info
    if pretrained:
        model_info = migrate.info_for_pretrained(model_info, plan.config)
    model = plan.model(model_info, pretrained)
    if not plan.objects:  # `fit` is handed its optimizer and its task
        refuse_lightning_module(model, task, is_new_run=recorded is None)
    if is_sharded:
        exchange = _shard(model, plan, pretrained, world, load_weights)
    else:
        place_model(model, world.device, info.channels_last)
        exchange = GradientExchange()

    state = inspect_train_state(model, task, world.device)
    probes = Probes(
        state=state, samples=samples, info=info, trainer=trainer, world=world, recorded=recorded
    )
    probes.materialize_lazy_layers()
    state.model_attributes.mark_unchanged()  # lazy layers have only now got their sizes
    if load_weights and not is_sharded:
        load_weights(model)
    probes.settle_the_loss()

    batch_split = BatchSplit(
        world.rank, world.size, trainer.micro_batch_size, exchange.needs_equal_passes
    )
    evaluator = Evaluator(
        train_state=state,
        feed=feed,
        batch_split=batch_split,
        trainer=trainer,
        world=world,
        exchange=exchange,
        seed=plan.seed,
    )
    return Components(
        plan=plan,
        world=world,
        feed=feed,
        info=info,
        samples=samples,
        probes=probes,
        pretrained=pretrained,
        train_state=state,
        exchange=exchange,
        is_sharded=is_sharded,
        batch_split=batch_split,
        evaluator=evaluator,
    )


def _with_parents_shapes(info: DataInfo, plan: Plan) -> DataInfo:
    """A branch onto other data builds its model as its parent's was built."""
    shape = plan.parent.get("shape")
    if not shape:
        return info
    input_shape = shape["input_shape"] and tuple(shape["input_shape"])
    return replace(info, input_shape=input_shape, num_classes=shape["num_classes"])


def _shard(
    model: nn.Module,
    plan: Plan,
    pretrained: Pretrained | None,
    world: World,
    load_weights: LoadWeights | None,
) -> GradientExchange:
    """Give the model its weights while it is whole and on the CPU, and then shard it."""
    # FSDP is slow to import, so other runs go without.
    from harness.checks.sharding import check_model_can_shard, check_plan_can_shard
    from harness.distributed.fsdp import ShardedExchange

    check_plan_can_shard(plan, pretrained)
    if load_weights:
        load_weights(model)
    check_model_can_shard(model)
    assert isinstance(world, DistributedWorld)
    is_bf16 = plan.trainer.precision == "bf16"
    gathers_in_bf16 = is_bf16 and migrate.gathers_in_bf16(defaults_format(plan.config))
    return ShardedExchange(model, world, gathers_in_bf16)
