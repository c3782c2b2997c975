"""A schedule as a torch LRScheduler, for any training loop."""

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
    """Call `step()` after each optimizer update. The optimizer's rate is the schedule's peak."""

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
        fields = peaks(optimizer)
        with epochs_from_argument(steps_per_epoch) as units:
            frame = Frame(units.with_duration("duration", duration), fields["lr"], optimizer=fields)
            self._scheduler = Scheduler(schedule, frame)
        self._scheduler.attach(optimizer)
        self._build = partial(type(self), steps_per_epoch=steps_per_epoch)
        self._arguments = (optimizer, schedule, duration)
        self._observed = False
        super().__init__(optimizer)

    def __reduce__(self) -> tuple[Any, ...]:
        """A fitted curve is made of closures, so a pickle holds what it was fitted from."""
        return self._build, self._arguments, self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)

    def step(self, epoch: int | None = None) -> None:
        if epoch is not None:
            raise InputError("step", "takes no argument: see observe(metric) and set_step(k)")
        self.set_step(self.last_epoch + 1)
        scheduler, total = self._scheduler, self._scheduler.clock.total
        if self.last_epoch == total + 1:
            log.warning(
                "ScheduledLR was fitted to %d updates, and training has gone past them, at rate "
                "%.4g. Give it the run's true length",
                *(total, self._last_lr[0]),
            )
        unfed = scheduler.plateau and not (self._observed or scheduler.has_observed)
        if unfed and self.last_epoch == total // 2 + 1:
            log.warning(
                "Plateau has seen no metric in %d updates, so it can't cut the rate. Call "
                "observe(metric) after each evaluation: other trainers don't",
                self.last_epoch,
            )

    def set_step(self, step: int) -> None:
        """Set the values for update number `step`, counted from 0."""
        self.last_epoch = check_int("step", step, 0)
        self._scheduler.apply(self.optimizer, self.last_epoch)
        self._last_lr = [float(group["lr"]) for group in self.optimizer.param_groups]

    def observe(self, metric: float) -> None:
        """For `Plateau`: report an evaluation. A cut applies from the next update."""
        self._observed = True
        self._scheduler.observe(self.last_epoch, float(metric))
        self.set_step(self.last_epoch)

    def get_lr(self) -> list[float | Tensor]:
        return list(self._last_lr)

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON. It holds no rate: those come from the schedule as it is now."""
        return {"step": self.last_epoch, **self._scheduler.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._scheduler.load_state_dict(state_dict)
        self.set_step(state_dict["step"])

    def save(self, path: str | Path) -> None:
        write_json(Path(path), self.state_dict())

    def load(self, path: str | Path) -> None:
        state = read_json(Path(path))
        if state is None or not {"step", "plateau"} <= set(state):
            raise InputError(path, "is missing, or is not a saved scheduler")
        self.load_state_dict(state)
