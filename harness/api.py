"""Train and load from Python, with no config."""

from __future__ import annotations

import signal
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from harness import saved
from harness.build import build_model
from harness.data.source import Source
from harness.engine.hook import Hook
from harness.engine.protocols import Task
from harness.engine.trainer import Trainer
from harness.engine.world import joined
from harness.errors import InputError, whole, within
from harness.hooks import Progress, TensorBoard
from harness.hooks.scheduler import Scheduler
from harness.parts import Parts, place
from harness.run import Run
from harness.runs.folder import Result
from harness.schedules import Frame, Schedule
from harness.schedules.fields import numeric_fields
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
    named = {"progress": Progress(), "tensorboard": TensorBoard(), **(hooks or {})}
    active = {name: hook for name, hook in named.items() if hook is not None}
    settings, seed = numeric_fields(optimizer.defaults), whole("seed", seed, 0)
    with within("data"):
        units = data.units()
    with within("trainer"):
        timetable = trainer.timetable(units)
    with within("scheduler"):
        scheduler = Scheduler(schedule, Frame(timetable.clock, settings["lr"], optimizer=settings))
    described = {
        "trainer": trainer,
        "scheduler": schedule,
        "data": data,
        "task": task,
        "model": model,
    }
    config = {
        "seed": seed,
        **_described(described),
        "optimizer": {**_described(optimizer), **settings},
        "hooks": _described(active),
    }
    with joined(trainer.device) as world:
        with within("data"):
            feed = data.load(seed, world.device)
        place(model, feed, world.device)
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


def _described(value: Any) -> Any:
    """Plain data that stands for an argument, so that a change to it is noticed on resume."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): _described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_described(item) for item in value]
    if isinstance(value, partial):
        return {**_described(value.func), **_described(value.keywords)}
    if hasattr(value, "__float__") and not getattr(value, "ndim", 0):
        return float(value)
    description = {"class": getattr(value, "__name__", type(value).__name__)}
    if isinstance(value, Schedule | Trainer | Source | Task) and is_dataclass(value):
        examples = ("train", "val", "test")  # these are fingerprinted
        return description | {
            f.name: _described(getattr(value, f.name))
            for f in fields(value)
            if f.name not in examples
        }
    return description
