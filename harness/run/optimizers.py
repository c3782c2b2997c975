"""Build a run's optimizers, each over its own parameters, and give each its loss."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from harness.checks.empty_batches import is_harmless_when_empty
from harness.checks.extra_optimizers import check_extra_optimizer, find_loss
from harness.checks.optimizer import (
    argument_names,
    check_holds_the_model,
    check_precision,
    requires_closure,
)
from harness.config.extra_optimizers import ExtraPlan, extra_plans
from harness.config.optimizer import parameters_to_train
from harness.config.plan import Plan
from harness.engine.groups import ParameterGroups
from harness.engine.step import Objective
from harness.errors import InputError, join_names, prefix_keys
from harness.hooks.extra_scheduler import ExtraScheduler
from harness.hooks.scheduler import Scheduler
from harness.optim import Muon
from harness.optim.direct_step import DirectStep
from harness.optim.groups import matching_parameters
from harness.run.components import Components
from harness.run.placement import compile_model, place_optimizer


def build_objectives(
    components: Components, scheduler: Scheduler, extra_schedulers: Sequence[ExtraScheduler]
) -> list[Objective]:
    """Return the task's loss with the main optimizer, and then each further loss with its own."""
    state = components.train_state
    claimed: set[Tensor] = set()
    further = []
    for extra, hook in zip(extra_plans(components.plan), extra_schedulers, strict=True):
        with prefix_keys(extra.key):
            parameters = _claim_parameters(components, extra, claimed)
            others = set(state.parameters().values()) - parameters
            groups = _build_groups(components, extra.plan, hook.scheduler, others, is_main=False)
            check_extra_optimizer(groups.optimizer)
            loss = partial(find_loss(state.task, extra.loss), state.model)
        hook.attach(groups)
        further.append(_objective(loss, groups, name=extra.name, is_due=hook.is_due))
        claimed |= parameters

    groups = _build_groups(components, components.plan, scheduler, claimed, is_main=True)
    return [_main_objective(components, groups), *further]


def _claim_parameters(
    components: Components, extra: ExtraPlan, claimed: Container[Tensor]
) -> set[Tensor]:
    """Return a further optimizer's parameters, none of which another optimizer may hold."""
    state = components.train_state
    if not extra.plan.objects:
        named = parameters_to_train(state)
        free = {p: name for name, p in reversed(named.items()) if p not in claimed}
        matches = set()
        for pattern in extra.patterns:
            matches.update(matching_parameters(pattern, free, named))
        if not any(p.requires_grad for p in free.keys() - matches):
            raise InputError("match", "leaves the main optimizer nothing to train")
        return matches

    parameters = _held_by(extra.plan.objects["optimizer"])
    names = {parameter: name for name, parameter in state.parameters().items()}
    if not parameters.issubset(names):
        cause = "holds parameters of neither the model nor the task, so they would not be saved"
        raise InputError("optimizer", f"{cause}. Make their module an attribute of one of those")
    of_the_main = _held_by(components.plan.objects["optimizer"])
    shared = [n for p, n in names.items() if p in parameters and (p in claimed or p in of_the_main)]
    if shared:
        raise InputError("optimizer", f"shares {join_names(shared)} with another optimizer")
    return parameters


def _held_by(optimizer: Any) -> set[Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


def _build_groups(
    components: Components,
    plan: Plan,
    scheduler: Scheduler,
    foreign: set[Tensor],
    is_main: bool,
) -> ParameterGroups:
    """Build the optimizer of `plan`, over all parameters but the `foreign` ones."""
    state = components.train_state
    optimizer, pending_groups = plan.optimizer(state, components.pretrained is not None, foreign)
    if is_main:
        check_holds_the_model(optimizer, state.model)
    check_precision(optimizer, state.model, plan.trainer)
    place_optimizer(optimizer, plan.trainer, state.device)
    if isinstance(optimizer, Muon):
        optimizer.split_by_type(state.model)
    with prefix_keys("scheduler"):
        scheduler.attach(optimizer)
    return ParameterGroups(optimizer, state, pending_groups, argument_names(optimizer), foreign)


def _main_objective(components: Components, groups: ParameterGroups) -> Objective:
    trainer = components.plan.trainer
    task = components.train_state.task
    model = components.train_state.model
    if trainer.compile:  # only this loss is compiled: all else gets the plain model
        model = compile_model(model, groups.optimizer, trainer, components.world)

    def loss(batch: Any) -> Any:
        return task.loss(model, batch)

    is_harmless = is_harmless_when_empty(task, components.world.device)
    return _objective(loss, groups, is_harmless_when_empty=is_harmless)


def _objective(loss: Callable[[Any], Any], groups: ParameterGroups, **details: Any) -> Objective:
    return Objective(
        loss=loss,
        groups=groups,
        optimizer_step=DirectStep(groups.optimizer),
        requires_closure=requires_closure(groups.optimizer),
        **details,
    )
