"""The hook that schedules a further optimizer, and keeps its state in the run's checkpoints."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from harness.engine.hook import BuiltIn
from harness.errors import prefix_keys
from harness.hooks.scheduler import Scheduler

if TYPE_CHECKING:
    from harness.engine.groups import ParameterGroups
    from harness.engine.loop import Engine


class ExtraScheduler(BuiltIn):
    """Says in which updates a further optimizer steps, and at what rate.

    Its columns end in the optimizer's name, as `lr_critic` does. Its rates are 0 before `start`.
    """

    def __init__(self, name: str, scheduler: Scheduler, start: int, every: int) -> None:
        self.name = name
        self.scheduler = scheduler
        self.start = start
        self.every = every
        self.shareable = scheduler.shareable
        self._groups: ParameterGroups | None = None

    @property
    def key(self) -> str:
        """The optimizer's place in a config."""
        return f"optimizers.{self.name}"

    @property
    def groups(self) -> ParameterGroups:
        """The optimizer, with its parameters."""
        assert self._groups, "`attach` comes first"
        return self._groups

    def attach(self, groups: ParameterGroups) -> None:
        """Take charge of an optimizer, to which `scheduler` has been attached."""
        self._groups = groups

    def is_due(self, step: int) -> bool:
        """Return whether the optimizer steps in update `step`."""
        return step >= self.start and (step - self.start) % self.every == 0

    def values(self, step: int) -> dict[str, float]:
        """Return the scheduled values of update `step` by column, before any group's scale."""
        values = self.scheduler.values(step)
        if step < self.start:
            values.update({column: 0.0 for column in values if column.split("_")[0] == "lr"})
        return self._as_columns(values)

    def on_step_start(self, engine: Engine) -> None:
        """Log the values of the coming update, and set them if the optimizer steps in it."""
        if not self.is_due(engine.step):
            engine.record.update(self.values(engine.step))
            return
        with prefix_keys(self.key):
            values = self.scheduler.apply(self.groups.optimizer, engine.step)
        engine.record.update(self._as_columns(values))

    def after_new_groups(self, engine: Engine) -> None:
        """Set the values of any group that a thaw has added during this update."""
        self.scheduler.apply_to_new_groups(self.groups.optimizer, engine.step)

    def after_new_data(self) -> None:
        """Tell a plateau schedule that its metric's past values no longer hold."""
        self.scheduler.after_new_data()

    def on_eval_end(self, engine: Engine, metrics: Mapping[str, float]) -> None:
        """Show a plateau schedule its metric, once the optimizer has begun."""
        if engine.step > self.start:
            with prefix_keys(self.key):
                self.scheduler.on_eval_end(engine, metrics)

    def state_dict(self) -> dict[str, Any]:
        """Return the optimizer's state and its schedule's, under the keys of the main one's."""
        groups = self.groups
        groups.refresh()
        return {
            "optimizer": groups.optimizer.state_dict(),
            "groups": groups.member_names(),
            "tuned": groups.changed_settings(),
            **self.scheduler.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` returned."""
        self.groups.load_state(state["optimizer"], state["groups"], state["tuned"])
        self.scheduler.load_state_dict(state)

    def _as_columns(self, values: Mapping[str, float]) -> dict[str, float]:
        columns = {}
        for column, value in values.items():
            if column != "batch_size":  # that is the run's, and is logged once
                columns[f"{column}_{self.name}"] = value
        return columns
