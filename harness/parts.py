"""The objects that a run is made of, however they were built."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from harness.engine.hook import EVENTS, Hook
from harness.engine.loop import Engine
from harness.engine.protocols import Feed, Task
from harness.engine.trainer import Timetable, Trainer
from harness.engine.world import World
from harness.errors import InputError, within
from harness.hooks.scheduler import Scheduler
from harness.runs.folder import Config
from harness.signals import StopRequest


@dataclass(kw_only=True)
class Parts:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    task: Task
    feed: Feed
    scheduler: Scheduler
    hooks: dict[str, Hook]
    trainer: Trainer
    timetable: Timetable
    seed: int
    world: World
    config: Config
    files: dict[str, str] = field(default_factory=dict)
    """A checksum for each key that names a rates file."""

    def engine(
        self, folder: Path, save: Callable[[], None], stop: StopRequest, **first: Hook
    ) -> Engine:
        """The scheduler's hook comes before any other."""
        kind = self.feed.info.targets
        if kind and self.task.targets and kind not in self.task.targets:
            fitting = {"classes": "classification", "values": "regression", "tokens": "next_token"}
            raise InputError(
                "task",
                f"needs targets that are {self.task.targets[0]}, and the data has {kind}: try "
                f"task={fitting[kind]}. Integer labels are classes, and floats are values",
            )
        if taken := {"scheduler", *first} & set(self.hooks):
            raise InputError(f"hooks.{taken.pop()}", "that name is taken by a built-in hook")
        for name, hook in self.hooks.items():
            for method in set(dir(type(hook))) - set(EVENTS):
                if method.startswith("on_"):
                    cause = f"{method} would never be called. The events are {', '.join(EVENTS)}"
                    raise InputError(f"hooks.{name}", cause)
        with within("scheduler"):
            self.scheduler.attach(self.optimizer)
        return Engine(
            model=self.model,
            optimizer=self.optimizer,
            task=self.task,
            feed=self.feed,
            hooks={"scheduler": self.scheduler, **first, **self.hooks},
            trainer=self.trainer,
            timetable=self.timetable,
            seed=self.seed,
            world=self.world,
            folder=folder,
            save=save,
            stop=stop,
        )
