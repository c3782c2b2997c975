"""Train and load from Python, with no config."""

from __future__ import annotations

import signal
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from harness.config.describe import described
from harness.config.plan import Plan
from harness.data.source import Source
from harness.engine.hook import Hook
from harness.engine.protocols import Task
from harness.engine.trainer import Trainer
from harness.errors import InputError, instance, within
from harness.hooks import Progress, TensorBoard
from harness.run.saved import Saved
from harness.run.slurm import is_one_of_several_tasks, join_tasks
from harness.run.start import Host, train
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
    instance("hooks", hooks or {}, Mapping, "{'name': MyHook()}")
    named = {"progress": Progress(), "tensorboard": TensorBoard(), **(hooks or {})}
    active = {name: hook for name, hook in named.items() if hook is not None}
    for name, hook in active.items():
        instance(f"hooks.{name}", hook, Hook, "MyHook(), whose class extends harness.Hook")
    given = {
        "trainer": instance("trainer", trainer, Trainer, "harness.Trainer(duration='10ep')"),
        "scheduler": instance("schedule", schedule, Schedule, "harness.schedules.Cosine()"),
        "data": instance("data", data, Source, "harness.data.Datasets(train=..., val=...)"),
        "task": instance("task", task, Task, "harness.tasks.Classification()"),
        "model": instance("model", model, nn.Module),
        "optimizer": instance("optimizer", optimizer, torch.optim.Optimizer),
        "hooks": active,
    }
    plan, host = Plan({"seed": seed}, given=given), Host()
    scheduler = plan.scheduler()
    with within("scheduler"):
        scheduler.attach(optimizer)  # first, since a group is described by its scales
    plan.config = described({"seed": plan.seed, **given})
    path = Path(folder).expanduser().absolute()
    if is_one_of_several_tasks():
        join_tasks(path)
    result, _ = train(plan, path, Launch(), host)
    if host.stop.number:
        signal.raise_signal(host.stop.number)
    return result


def load_model(path: str | Path, *, best: bool = False, into: nn.Module | None = None) -> nn.Module:
    """The model of a checkpoint, or of a run folder's last or best one: on the CPU, in eval mode.

    It is built from the run's config, which names code to run. With `into`, the weights go into
    that module and nothing else is run.
    """
    saved = Saved.find(Path(path).expanduser(), best)
    if into is not None:
        saved.load_into(into)
        return into.eval()
    if "_target_" not in saved.checkpoint.config["model"]:
        raise InputError(path, "was trained by harness.fit: pass its model as `into`")
    return saved.built()[0].eval()
