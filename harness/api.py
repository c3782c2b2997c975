"""Train and load models from Python, with no config."""

from __future__ import annotations

import signal
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from harness.checks.describe import describe_arguments
from harness.config.plan import Plan
from harness.data.source import Source
from harness.distributed.slurm import is_srun_task, join_srun_tasks
from harness.engine.hook import Hook
from harness.engine.task import Task
from harness.engine.trainer import Trainer
from harness.errors import InputError, check_type, prefix_keys
from harness.hooks import Progress, TensorBoard
from harness.run.context import RunContext
from harness.run.saved import SavedCheckpoint
from harness.run.start import train
from harness.schedules import Schedule
from harness.store.schema import Launch, Result


def fit(
    *,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    schedule: Schedule,
    data: Source,
    task: Task,
    trainer: Trainer,
    folder: str | Path,
    hooks: Mapping[str, Hook | None] | None = None,
    seed: int = 0,
) -> Result:
    """Train `model` in place, and return how the run ended.

    Logs and checkpoints go into `folder`. If that holds this run already, training goes on from
    its last checkpoint. `hooks` adds to `progress` and `tensorboard`; None under either name
    removes it. After a signal the state is saved and the signal is raised again.
    """
    all_hooks = _with_default_hooks(hooks or {})
    objects = {
        "trainer": check_type("trainer", trainer, Trainer, "harness.Trainer(duration='10ep')"),
        "scheduler": check_type("schedule", schedule, Schedule, "harness.schedules.Cosine()"),
        "data": check_type("data", data, Source, "harness.data.Datasets(train=..., val=...)"),
        "task": check_type("task", task, Task, "harness.tasks.Classification()"),
        "model": check_type("model", model, nn.Module),
        "optimizer": check_type("optimizer", optimizer, torch.optim.Optimizer),
        "hooks": all_hooks,
    }
    plan = Plan({"seed": seed}, objects=objects)
    # The scheduler gives each parameter group its scales, which the description must have.
    scheduler = plan.scheduler()
    with prefix_keys("scheduler"):
        scheduler.attach(optimizer)
    plan.config = describe_arguments({"seed": plan.seed, **objects})

    path = Path(folder).expanduser().absolute()
    if is_srun_task():
        join_srun_tasks(path)
    context = RunContext()
    outcome = train(plan, path, Launch(), context)
    if context.stop.number:
        signal.raise_signal(context.stop.number)
    return outcome.result


def load_model(path: str | Path, *, best: bool = False, into: nn.Module | None = None) -> nn.Module:
    """Return the model of a checkpoint, or of a run folder's last or best one, in eval mode.

    It is built on the CPU from the run's config, which names code to run. With `into`, the weights
    go into that module and nothing else is run.
    """
    saved = SavedCheckpoint.find(Path(path).expanduser(), best)
    if into is not None:
        saved.load_into(into)
        return into.eval()
    if "_target_" not in saved.checkpoint.config["model"]:
        raise InputError(path, "was trained by harness.fit: pass its model as `into`")
    model, _ = saved.build_model()
    return model.eval()


def _with_default_hooks(hooks: Mapping[str, Hook | None]) -> dict[str, Hook]:
    check_type("hooks", hooks, Mapping, "{'name': MyHook()}")
    example = "MyHook(), whose class extends harness.Hook"
    checked = {}
    for name, hook in {"progress": Progress(), "tensorboard": TensorBoard(), **hooks}.items():
        if hook is not None:
            checked[name] = check_type(f"hooks.{name}", hook, Hook, example)
    return checked
