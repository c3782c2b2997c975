"""Plan a run from Python objects, as `fit` is given them."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from harness.checks.describe import describe_arguments
from harness.checks.describe_code import (
    describe_hook,
    describe_model,
    describe_optimizer,
    describe_task,
)
from harness.config.extra_optimizers import extra_plans
from harness.config.old_defaults import with_old_defaults
from harness.config.plan import Plan
from harness.data.source import Source
from harness.engine.hook import Hook
from harness.engine.task import Task
from harness.engine.trainer import Trainer
from harness.errors import InputError, check_type, prefix_keys
from harness.hooks import Progress, TensorBoard
from harness.optim.extra import ExtraOptimizer
from harness.schedules import Schedule
from harness.store import migrate
from harness.store.folder import RunFolder
from harness.store.schema import with_defaults_format
from harness.store.secrets import withhold_secrets


def plan_from_objects(
    *,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    schedule: Schedule,
    data: Source,
    task: Task,
    trainer: Trainer,
    folder: RunFolder,
    hooks: Mapping[str, Hook | None] | None = None,
    seed: int = 0,
    head: str | Sequence[str] | None = None,
    optimizers: Mapping[str, ExtraOptimizer] | None = None,
) -> Plan:
    """Check the arguments of `fit`, and return a plan whose config describes them."""
    all_hooks = _with_default_hooks(hooks or {})
    source = "Loaders" if isinstance(data, torch.utils.data.DataLoader) else "Datasets"
    objects = {
        "trainer": check_type("trainer", trainer, Trainer, "harness.Trainer(duration='10ep')"),
        "scheduler": check_type("schedule", schedule, Schedule, "harness.schedules.Cosine()"),
        "data": check_type("data", data, Source, f"harness.data.{source}(train=..., val=...)"),
        "task": check_type("task", task, Task, "harness.tasks.Classification()"),
        "model": check_type("model", model, nn.Module),
        "optimizer": check_type("optimizer", optimizer, torch.optim.Optimizer),
        "hooks": all_hooks,
    }
    if optimizers:
        objects["optimizers"] = _check_extra_optimizers(optimizers)
    config = with_defaults_format({"seed": seed}, folder.defaults_format())
    arguments = {}
    for section, instance in objects.items():
        arguments[section] = with_old_defaults(section, instance, config, only_arguments=True)
        objects[section] = with_old_defaults(section, instance, config)
    plan = Plan(config, objects=objects)
    # The scheduler gives each parameter group its scales, which the description must have.
    scheduler = plan.at_some_pace().scheduler()
    with prefix_keys("scheduler"):
        scheduler.attach(optimizer)
    for extra in extra_plans(plan.at_some_pace()):
        scheduler = extra.scheduler().scheduler
        with prefix_keys(f"{extra.key}.scheduler"):
            scheduler.attach(extra.plan.objects["optimizer"])

    # Each object is described by its class and arguments, and the user's own in more detail.
    # A folder whose stored config lacks that detail is compared by class alone.
    by_class = describe_arguments({**config, "seed": plan.seed, **arguments})
    by_class["optimizer"]["head"] = describe_arguments(head)
    for name, given in (optimizers or {}).items():
        by_class["optimizers"][name]["optimizer"].update(describe_optimizer(given.optimizer, model))
    hook_settings = {}
    for name, hook in all_hooks.items():
        hook_settings[name] = describe_hook(hook) | by_class["hooks"][name]
    plan.config = {
        **by_class,
        "hooks": hook_settings,
        "optimizer": by_class["optimizer"] | describe_optimizer(optimizer, model),
        "model": describe_model(model) | by_class["model"],
        "task": by_class["task"] | describe_task(task),
    }
    plan.config = withhold_secrets(plan.config)
    if not folder.is_blank():
        plan.config = migrate.as_fit_described(plan.config, by_class, folder.config())
    return plan


def check_returned_arguments(returned: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the arguments of `fit` that a user's function has built.

    They may lack `schedule` and `folder`, which `tune` and `check` can supply.
    """
    arguments = dict(check_type("the function's result", returned, Mapping))
    try:
        inspect.signature(plan_from_objects).bind(**{"schedule": None, "folder": None} | arguments)
    except TypeError as error:
        cause = f"must be the arguments of harness.fit: {error}"
        raise InputError("the function's result", cause) from None
    return arguments


def _check_extra_optimizers(optimizers: Mapping[str, ExtraOptimizer]) -> dict[str, ExtraOptimizer]:
    example = "harness.ExtraOptimizer(optimizer=..., schedule=..., loss=...)"
    check_type("optimizers", optimizers, Mapping, f"{{'name': {example}}}")
    for name, extra in optimizers.items():
        check_type(f"optimizers.{name}", extra, ExtraOptimizer, example)
        with prefix_keys(f"optimizers.{name}"):
            check_type("optimizer", extra.optimizer, torch.optim.Optimizer)
            check_type("schedule", extra.schedule, Schedule, "harness.schedules.Cosine()")
    return dict(optimizers)


def _with_default_hooks(hooks: Mapping[str, Hook | None]) -> dict[str, Hook]:
    check_type("hooks", hooks, Mapping, "{'name': MyHook()}")
    example = "MyHook(), whose class extends harness.Hook"
    checked = {}
    for name, hook in {"progress": Progress(), "tensorboard": TensorBoard(), **hooks}.items():
        if hook is not None:
            checked[name] = check_type(f"hooks.{name}", hook, Hook, example)
    return checked
