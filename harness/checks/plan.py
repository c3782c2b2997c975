"""What is refused or warned of before training, whichever way a run was started.

They come in this order: `reopen.check_folder`, `check_plan` (both without torch), the checks of
each part as it is built, and `preflight` on a batch.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING

from harness.config.plan import SWEEP_DEFAULTS, Plan
from harness.engine.hook import EVENTS, Hook
from harness.engine.task import Task
from harness.engine.trainer import Trainer
from harness.errors import InputError
from harness.hooks import EarlyStop
from harness.store.schema import DataInfo

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer

log = logging.getLogger(__name__)

_TASK_FOR = {"classes": "classification", "values": "regression", "tokens": "next_token"}


def check_plan(plan: Plan) -> None:
    """Building the lengths, the schedule and the hooks refuses their own bad settings."""
    intervals, scheduler, hooks = plan.intervals, plan.scheduler(), plan.hooks()
    ends = plan.units.ramp_ends(plan.trainer.duration)
    if ends and ends[-1] > intervals.clock.total and not plan.parent:
        log.warning(
            "data.batch_ramp: lasts %s updates, and the run %s, so data.batch_size is never "
            "reached",
            *(f"{ends[-1]:,}", f"{intervals.clock.total:,}"),
        )
    watched = scheduler.plateau or any(isinstance(hook, EarlyStop) for hook in hooks.values())
    if watched and intervals.eval_every is None:
        idle = InputError(
            "trainer.eval_every", "is null, and plateau and early stopping act on evaluations"
        )
        if not plan.given:
            raise idle
        log.warning("%s", idle)  # scripts that ran must keep running


def warn_of_sweep_keys(overrides: Iterable[str], plan: Plan | None = None) -> None:
    """For a single run: those that were typed, and those that its config sets."""
    typed = {override.partition("=")[0].lstrip("+") for override in overrides}
    for key, default in SWEEP_DEFAULTS.items():
        if f"sweep.{key}" in typed or (plan and plan.config["sweep"].get(key) != default):
            log.warning("sweep.%s: has no effect on a single run. To sweep, add -m", key)


def check_targets(task: Task, info: DataInfo) -> None:
    if info.targets and task.targets and info.targets not in task.targets:
        raise InputError(
            "task",
            f"needs targets that are {task.targets[0]}, and the data has {info.targets}: try "
            f"task={_TASK_FOR[info.targets]}. Integer labels are classes, and floats are values",
        )
    if info.class_counts and sum(map(bool, info.class_counts)) == 1:
        log.warning("data: every training example is of one class, so there is nothing to learn")


def check_optimizer(optimizer: Optimizer, model: nn.Module, trainer: Trainer) -> None:
    import torch

    from harness.engine.update import needs_closure

    if set(model.parameters()).isdisjoint(p for g in optimizer.param_groups for p in g["params"]):
        raise InputError("optimizer", "holds none of the model's parameters")
    if trainer.precision != "fp16":
        return
    if needs_closure(optimizer):
        cause = f"fp16's loss scaling can't serve {type(optimizer).__name__}'s closure. Use bf16"
        raise InputError("trainer.precision", cause)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.dtype in (torch.float16, torch.bfloat16):
            cause = f"fp16 keeps the trained weights in float32, and {name} is {parameter.dtype}"
            raise InputError("trainer.precision", f"{cause}. Convert it, or use bf16")


def check_hooks(hooks: Mapping[str, Hook], taken: Collection[str]) -> None:
    for name, hook in hooks.items():
        if name in taken:
            raise InputError(f"hooks.{name}", "that name is taken by a built-in hook")
        for method in set(dir(type(hook))) - set(EVENTS):
            if method.startswith("on_"):
                cause = f"{method} would never be called. The events are {', '.join(EVENTS)}"
                raise InputError(f"hooks.{name}", cause)
