"""A schedule as a torch LRScheduler, for any training loop.

Users' pickles name this module and its class, so neither may move.
"""

from __future__ import annotations

import logging
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from harness.clock import Duration, epochs_from_argument
from harness.errors import InputError, check_int, check_type
from harness.hooks.scheduler import Scheduler
from harness.schedules import Frame, Schedule
from harness.schedules.fields import peaks
from harness.store.documents import read_json, write_json

log = logging.getLogger(__name__)


class ScheduledLR(LRScheduler):
    """A torch `LRScheduler` that follows `schedule`, fitted to a run of length `duration`.

    Call `step()` after each update of the `optimizer`. Its rate is the schedule's peak, and a
    parameter group with another rate keeps its proportion. `duration` is a number of updates, or of
    epochs such as `"10ep"`. Any length in epochs needs `steps_per_epoch`.

    >>> import torch
    >>> from harness.schedules import Linear
    >>> optimizer = torch.optim.SGD(torch.nn.Linear(4, 1).parameters(), lr=0.1)
    >>> scheduler = harness.ScheduledLR(optimizer, Linear(), duration=2)
    >>> optimizer.step()
    >>> scheduler.step()
    >>> scheduler.get_last_lr()
    [0.05]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        schedule: Schedule,
        duration: Duration,
        *,
        steps_per_epoch: int | None = None,
    ) -> None:
        check_type("schedule", schedule, Schedule, "harness.schedules.Cosine()")
        if steps_per_epoch is not None:
            steps_per_epoch = check_int("steps_per_epoch", steps_per_epoch)
        settings = peaks(optimizer)
        with epochs_from_argument(steps_per_epoch) as clock:
            run_clock = clock.with_duration("duration", duration)
            frame = Frame(run_clock, peak=settings["lr"], optimizer=settings)
            self._scheduler = Scheduler(schedule, frame)
        self._scheduler.attach(optimizer)
        self._constructor = partial(type(self), steps_per_epoch=steps_per_epoch)
        self._arguments = (optimizer, schedule, duration)
        self._observe_was_called = False
        super().__init__(optimizer)  # last, since it calls `step` to set the rates of update 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the constructor's arguments and the state, since a curve is made of closures."""
        return self._constructor, self._arguments, self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)

    def step(self, epoch: int | None = None) -> None:
        """Move on to the next update. torch's deprecated `epoch` argument is refused."""
        if epoch is not None:
            raise InputError("step", "takes no argument: see observe(metric) and set_step(k)")
        self.set_step(self.last_epoch + 1)  # torch's name for the count of calls to `step`
        total = self._scheduler.clock.total
        if self.last_epoch == total + 1:
            log.warning(
                "ScheduledLR was fitted to %d updates, and training has gone past them, at rate "
                "%.4g. Give it the run's true length",
                total,
                self._last_lr[0],
            )
        is_halfway = self.last_epoch == total // 2 + 1
        if is_halfway and self._plateau_has_no_metric():
            log.warning(
                "Plateau has seen no metric in %d updates, so it can't cut the rate. Call "
                "observe(metric) after each evaluation: other trainers don't",
                self.last_epoch,
            )

    def set_step(self, step: int) -> None:
        """Give the optimizer the scheduled values of update number `step`, counted from 0."""
        self.last_epoch = check_int("step", step, 0)
        self._scheduler.apply(self.optimizer, self.last_epoch)
        self._last_lr = [float(group["lr"]) for group in self.optimizer.param_groups]

    def observe(self, metric: float) -> None:
        """Report an evaluation's metric to `Plateau`. A cut applies from the next update."""
        self._observe_was_called = True
        self._scheduler.observe(self.last_epoch, float(metric))
        self.set_step(self.last_epoch)

    def get_lr(self) -> list[float | Tensor]:
        """Return the rate that each parameter group has for the next update."""
        return list(self._last_lr)

    def state_dict(self) -> dict[str, Any]:
        """Return the count of updates and `Plateau`'s state, as values that JSON can hold.

        It has no rates: after loading, those come from the schedule as it is then.
        """
        return {"step": self.last_epoch, **self._scheduler.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore a `state_dict`, and give the optimizer the values of the update it was at."""
        self._scheduler.load_state_dict(state_dict)
        self.set_step(state_dict["step"])

    def save(self, path: str | Path) -> None:
        """Write the scheduler's state to a JSON file."""
        write_json(Path(path), self.state_dict())

    def load(self, path: str | Path) -> None:
        """Continue from a file that `save` wrote."""
        state = read_json(Path(path))
        if state is None or not {"step", "plateau"} <= set(state):
            raise InputError(path, "is missing, or is not a saved scheduler")
        self.load_state_dict(state)

    def _plateau_has_no_metric(self) -> bool:
        if self._scheduler.plateau is None:
            return False
        # Neither is enough alone: a call during warmup leaves no state, and a loaded state no call.
        return not (self._observe_was_called or self._scheduler.has_observed)
