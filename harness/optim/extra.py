"""A further optimizer, as it is passed to `fit`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from harness.clock import Duration
    from harness.schedules import Schedule


@dataclass(frozen=True, kw_only=True)
class ExtraOptimizer:
    """An optimizer beside the main one, such as a discriminator's, with its own loss and schedule.

    `loss` is a method of the task, or its name, and is called as `Task.loss` is. The optimizer
    steps after the main one in update `start`, and then in one update of `every`. Its schedule
    is a function of the run's update, however often it steps.
    """

    optimizer: Optimizer
    schedule: Schedule
    loss: str | Callable[[Any, Any], Any]
    start: Duration = 0
    every: int = 1
