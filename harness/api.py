"""Train and load from Python, with no config."""

from __future__ import annotations

import signal
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from harness import saved
from harness.build import build_model
from harness.data.source import Source
from harness.describe import described
from harness.engine.hook import Hook
from harness.engine.layout import place
from harness.engine.protocols import Task
from harness.engine.trainer import Trainer
from harness.engine.world import joined
from harness.errors import InputError, instance, whole, within
from harness.hooks import Progress, TensorBoard
from harness.hooks.scheduler import Scheduler
from harness.parts import Parts
from harness.run import Run
from harness.runs.folder import Result
from harness.schedules import Frame, Schedule
from harness.schedules.fields import peaks
from harness.signals import StopRequest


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
    instance("schedule", schedule, Schedule, "harness.schedules.Cosine()")
    instance("data", data, Source, "harness.data.Datasets(train=..., val=...)")
    instance("task", task, Task, "harness.tasks.Classification()")
    instance("trainer", trainer, Trainer, "harness.Trainer(duration='10ep')")
    if set(model.parameters()).isdisjoint(p for g in optimizer.param_groups for p in g["params"]):
        raise InputError("optimizer", "holds none of the model's parameters")
    settings, seed = peaks(optimizer), whole("seed", seed, 0)
    with within("data"):
        units = data.units()
    with within("trainer"):
        timetable = trainer.timetable(units)
    with within("scheduler"):
        scheduler = Scheduler(schedule, Frame(timetable.clock, settings["lr"], optimizer=settings))
        scheduler.attach(optimizer)
    given = {"trainer": trainer, "scheduler": schedule, "data": data, "task": task, "model": model}
    config = described({"seed": seed, **given, "optimizer": optimizer, "hooks": active})
    with joined(trainer.device) as world:
        with within("data"):
            feed = data.load(seed, world.device)
        place(model, feed, world.device)
        _move_state_with_parameters(optimizer)
        parts = Parts(
            model=model,
            optimizer=optimizer,
            task=task,
            feed=feed,
            scheduler=scheduler,
            hooks=active,
            trainer=trainer,
            timetable=timetable,
            seed=seed,
            world=world,
            config=config,
        )
        with StopRequest().listening() as stop:
            result = Run(parts, Path(folder).expanduser().absolute(), {}, stop).train()
    if stop.number:
        signal.raise_signal(stop.number)
    return result


def load_model(path: str | Path, *, best: bool = False, into: nn.Module | None = None) -> nn.Module:
    """The model of a checkpoint, or of a run folder's last or best one: on the CPU, in eval mode.

    It is built from the run's config, which names code to run. With `into`, the weights go into
    that module and nothing else is run.
    """
    file, state = saved.of_a_run(Path(path).expanduser(), best)
    if into is None:
        if "_target_" not in state["config"]["model"]:
            raise InputError(path, "was trained by harness.fit: pass its model as `into`")
        with torch.random.fork_rng(devices=[]):
            into = build_model(
                state["config"], state["data"]["input_shape"], state["data"]["num_classes"]
            )
    saved.load_weights(into, file, state)
    return into.eval()


def _move_state_with_parameters(optimizer: torch.optim.Optimizer) -> None:
    """State that it has already, as Adagrad does, must take their new device and layout."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and value.ndim and value.shape == parameter.shape:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
