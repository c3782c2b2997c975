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

    Pass it to `fit` as `optimizers={"NAME": ExtraOptimizer(...)}`. `optimizer` is a torch optimizer
    whose parameters the main one doesn't hold. `loss` is a method of the task, or its name, which
    takes the model and a batch as `Task.loss` does.

    It steps after the main optimizer in update `start`, and then in one update of `every`. Its
    `schedule` is a function of the run's update, however often it steps.

    >>> import torch
    >>> from harness.schedules import Constant
    >>> discriminator = torch.nn.Linear(64, 1)
    >>> extra = harness.ExtraOptimizer(
    ...     optimizer=torch.optim.Adam(discriminator.parameters(), lr=0.001),
    ...     schedule=Constant(),
    ...     loss="discriminator_loss",
    ...     start=200,
    ... )
    """

    optimizer: Optimizer
    schedule: Schedule
    loss: str | Callable[[Any, Any], Any]
    start: Duration = 0
    every: int = 1
