"""Add an optimizer, a scheduler and hooks to a run's components, which gives its engine."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch.optim import Optimizer

from harness.checks.extra_optimizers import try_extra_loss
from harness.checks.half_precision import refuse_half_precision_training
from harness.checks.hooks import check_hooks, find_listeners
from harness.checks.preflight import preflight
from harness.checks.unsaved_state import UnsavedState
from harness.config.extra_optimizers import extra_schedulers
from harness.engine.hook import Hook, Listeners
from harness.engine.loop import Engine
from harness.errors import InputError
from harness.hooks import Thaw
from harness.hooks.extra_scheduler import ExtraScheduler
from harness.hooks.scheduler import Scheduler
from harness.run.components import Components
from harness.run.exchange import choose_exchange
from harness.run.optimizers import build_objectives
from harness.store import migrate
from harness.store.schema import State
from harness.store.secrets import withhold_secrets
from harness.system.signals import StopRequest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Training:
    """An engine, with the components and the scheduler that it was built from."""

    components: Components
    scheduler: Scheduler
    extra_schedulers: Sequence[ExtraScheduler]
    """Those of the further optimizers."""
    engine: Engine
    unsaved_state: UnsavedState

    def start(self, state: State | None = None) -> None:
        """Load a saved state, if there is one, and try the model on a batch."""
        engine = self.engine
        if state:
            self.load_state(state)
        if engine.world.size > 1 and not self.components.is_sharded:
            engine.world.broadcast(engine.groups.parameters)  # a script's ranks may draw their own

        plateau = self.scheduler.plateau
        monitored = {"trainer.monitor": engine.monitor.metric}
        if plateau:
            monitored["scheduler.monitor"] = plateau.watched.metric
        for extra in self.extra_schedulers:
            if extra.scheduler.plateau:
                monitored[f"{extra.key}.scheduler.monitor"] = extra.scheduler.plateau.watched.metric
        samples = self.components.samples
        preflight(engine, self.components.info, samples, monitored)
        for objective, extra in zip(engine.objectives[1:], self.extra_schedulers, strict=True):
            try_extra_loss(engine, objective, extra.start, samples)
        self.components.probes.settle_repeatability()
        if plateau and self.scheduler.monitor_is_default:
            log.warning("scheduler.mode is null, so a lower %s counts as better", plateau.monitor)

    def load_state(self, state: State) -> None:
        """Give the engine a stored state, of any format."""
        engine = self.engine
        upgraded = migrate.upgrade_state(
            state,
            parameter_names=[name for name, _ in engine.model.named_parameters()],
            configured_groups=len(engine.optimizer.param_groups),
            initial_flags=engine.train_state.flags(),
        )
        engine.load_state(upgraded)


def build_training(
    components: Components,
    folder: Path,
    save: Callable[[], None],
    stop: StopRequest,
    built_in_hooks: Mapping[str, Hook],
    without_hooks: Collection[str] = (),
    last_hooks: Mapping[str, Hook] | None = None,
) -> Training:
    """Put the model in its training modes, and build the optimizer, the hooks and the engine.

    Args:
        folder: Where hooks write.
        save: What the engine calls to have a checkpoint written.
        built_in_hooks: They are called after the scheduler, and before the plan's hooks.
        without_hooks: The names of any of the plan's hooks to leave out.
        last_hooks: They are called after the plan's hooks.
    """
    plan = components.plan
    state = components.train_state
    task = state.task
    monitor = plan.monitor(task)
    scheduler = plan.scheduler().with_default_monitor(monitor, task.monitor)
    extras = extra_schedulers(plan)
    for extra in extras:
        extra.scheduler = extra.scheduler.with_default_monitor(monitor, task.monitor)

    built_in = {"scheduler": scheduler, **{extra.key: extra for extra in extras}, **built_in_hooks}
    configured = {name: hook for name, hook in plan.hooks().items() if name not in without_hooks}
    check_hooks(configured, reserved_names=built_in)
    hooks = {**built_in, **configured, **(last_hooks or {})}

    # The modes come first, since a model's own `train()` may freeze parameters.
    components.probes.settle_the_modes()
    _settle_the_head(components, hooks)
    if components.pretrained:
        refuse_half_precision_training(state.model, components.pretrained, hooks.values())
    objectives = build_objectives(components, scheduler, extras)
    listeners = _listeners(components, hooks, objectives[0].groups.optimizer)

    engine = Engine(
        train_state=state,
        objectives=objectives,
        exchange=choose_exchange(components, objectives, hooks),
        feed=components.feed,
        batch_split=components.batch_split,
        evaluator=components.evaluator,
        hooks=hooks,
        listeners=listeners,
        trainer=plan.trainer,
        intervals=plan.intervals,
        monitor=monitor,
        seed=plan.seed,
        world=components.world,
        folder=folder,
        config=withhold_secrets(plan.config),
        save=save,
        stop=stop,
    )
    return Training(components, scheduler, extras, engine, UnsavedState(state, hooks))


def _settle_the_head(components: Components, hooks: Mapping[str, Hook]) -> None:
    """Find the head, if anything in the run needs to know it."""
    optimizer = components.plan.config["optimizer"]
    stated = optimizer.get("head")
    thaws_the_body = any(isinstance(hook, Thaw) and hook.match is None for hook in hooks.values())
    if optimizer.get("layer_decay") or thaws_the_body:
        components.probes.settle_the_head(stated)
    elif stated and not components.plan.parent:  # a branch may have dropped its parent's thaw
        cause = "has no effect without optimizer.layer_decay, or hooks=thaw with no match"
        raise InputError("optimizer.head", cause)


def _listeners(
    components: Components, hooks: Mapping[str, Hook], optimizer: Optimizer
) -> Listeners:
    listeners = find_listeners(hooks, components.world.rank)
    if components.is_sharded:
        from harness.checks.sharding import check_training_can_shard, guard_rank0_hooks
        from harness.distributed.fsdp import ShardedExchange

        assert isinstance(components.exchange, ShardedExchange)
        check_training_can_shard(components.train_state, optimizer, hooks)
        guard_rank0_hooks(listeners, hooks, components.exchange)
    return listeners
