"""Train and load from Python, with no config."""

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
    """Train `model` in place, continuing from `folder` if it holds this run already.

    `hooks` adds to `progress` and `tensorboard`; None under either name removes it. After a signal
    the state is saved and the signal is raised again.
    """
    check_type("hooks", hooks or {}, Mapping, "{'name': MyHook()}")
    named = {"progress": Progress(), "tensorboard": TensorBoard(), **(hooks or {})}
    active = {name: hook for name, hook in named.items() if hook is not None}
    for name, hook in active.items():
        check_type(f"hooks.{name}", hook, Hook, "MyHook(), whose class extends harness.Hook")
    given = {
        "trainer": check_type("trainer", trainer, Trainer, "harness.Trainer(duration='10ep')"),
        "scheduler": check_type("schedule", schedule, Schedule, "harness.schedules.Cosine()"),
        "data": check_type("data", data, Source, "harness.data.Datasets(train=..., val=...)"),
        "task": check_type("task", task, Task, "harness.tasks.Classification()"),
        "model": check_type("model", model, nn.Module),
        "optimizer": check_type("optimizer", optimizer, torch.optim.Optimizer),
        "hooks": active,
    }
    plan, host = Plan({"seed": seed}, given=given), RunContext()
    scheduler = plan.scheduler()
    with prefix_keys("scheduler"):
        scheduler.attach(optimizer)  # first, since a group is described by its scales
    plan.config = describe_arguments({"seed": plan.seed, **given})
    path = Path(folder).expanduser().absolute()
    if is_srun_task():
        join_srun_tasks(path)
    result, _ = train(plan, path, Launch(), host)
    if host.stop.number:
        signal.raise_signal(host.stop.number)
    return result


def load_model(path: str | Path, *, best: bool = False, into: nn.Module | None = None) -> nn.Module:
    """The model of a checkpoint, or of a run folder's last or best one: on the CPU, in eval mode.

    It is built from the run's config, which names code to run. With `into`, the weights go into
    that module and nothing else is run.
    """
    saved = SavedCheckpoint.find(Path(path).expanduser(), best)
    if into is not None:
        saved.load_into(into)
        return into.eval()
    if "_target_" not in saved.checkpoint.config["model"]:
        raise InputError(path, "was trained by harness.fit: pass its model as `into`")
    return saved.built()[0].eval()
