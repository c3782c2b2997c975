"""The hook that gives the optimizer a schedule's values before each update."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from harness.clock import Clock
from harness.engine.hook import BuiltIn
from harness.errors import FullKeyError, InputError, suggest
from harness.monitor import Monitor
from harness.schedules import Frame, Plateau, Schedule
from harness.schedules.fields import assign, numeric_fields
from harness.schedules.plateau import PlateauState
from harness.schedules.survey import check_rate

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from harness.engine.loop import Engine

_Assignment = tuple[str, str, float]
"""(field, column, scale): a parameter group's `field` is set to `values[column] * scale`."""

# A multiple of one of these could pass 1, so groups don't keep their proportions of them.
_MOMENTUM_FIELDS = ("momentum", "beta1", "beta2")


class Scheduler(BuiltIn):
    """Sets the rate of each update, and any other scheduled field, from the update's number.

    Preview, training and resume all get their numbers from `values`, so they can't disagree. The
    only state is that of `Plateau`.
    """

    def __init__(self, schedule: Schedule, frame: Frame, shrunk_to: Clock | None = None) -> None:
        """`shrunk_to` is the clock of a shorter run, in which the whole curve is to pass."""
        self.curve = schedule.curve(frame)
        self.clock = frame.clock
        if shrunk_to:
            self.curve = self.curve.shrunk(frame.clock.total, shrunk_to.total)
            self.clock = shrunk_to
        self.plateau = schedule if isinstance(schedule, Plateau) else None
        self.shareable = self.plateau is None
        self.monitor_is_default = False
        """Whether plateau assumes that lower is better, since nothing says which way is."""
        self._peak = self.curve.peak or frame.peak
        self._plateau_state = PlateauState()
        self._rate_rules = {"lr": self.curve.at}
        for name, rule in self.curve.groups.items():
            self._rate_rules[f"lr_{name}"] = rule
        self._assignments: list[list[_Assignment]] = []
        """For each parameter group of the attached optimizer, what `apply` sets in it."""
        self._scaled_rates: dict[str, tuple[str, float]] = {}
        """The (column, scale) of each group whose rate is scaled, by the name it is logged as."""

    def values(self, step: int) -> dict[str, float]:
        """Return the scheduled values of update `step` by column, before any group's scale.

        The columns are `lr`, `lr_<name>` for each group with a schedule of its own, the other
        scheduled fields, and `batch_size` if it changes during the run.
        """
        values = {}
        for column, rule in self._rate_rules.items():
            values[column] = rule(step) * self._plateau_state.factor
        for field, rule in self.curve.fields.items():
            values[field] = rule(step)
        batches = self.clock.batch_schedule
        if batches and batches.varies:
            values["batch_size"] = batches.segment(step).batch_size
        return values

    def with_default_monitor(self, *monitors: object) -> Scheduler:
        """Return a copy whose plateau knows whether its metric should fall or rise.

        Unless plateau has a `mode`, it takes that of the first of `monitors` that has the same
        metric, or else the one that the metric's name implies. Failing both, `guessed` is set.
        """
        scheduler = copy.copy(self)
        if self.plateau:
            try:
                monitor = Monitor.parse("scheduler.mode", self.plateau.stated, monitors)
            except InputError:
                monitor = self.plateau.watched
                scheduler.monitor_is_default = True
            scheduler.plateau = replace(self.plateau, monitor=monitor.metric, mode=monitor.mode)
        return scheduler

    @property
    def has_observed(self) -> bool:
        """Whether any evaluation has left a trace in plateau's state."""
        return self._plateau_state != PlateauState()

    def check_groups(self, names: Collection[str]) -> None:
        """Refuse a schedule for a parameter group that is not among `names`."""
        unknown = [name for name in self.curve.groups if name not in names]
        if unknown:
            cause = f"the optimizer has no group of that name. {suggest(unknown[0], names)}"
            raise FullKeyError(f"scheduler.groups.{unknown[0]}", cause)

    def attach(self, optimizer: Optimizer) -> None:
        """Work out what `apply` is to set in each of the optimizer's parameter groups.

        A group keeps its proportion of the optimizer's default. If the default rate is 0.1 and a
        group's is 0.01, that group always gets a tenth of the scheduled rate.
        """
        groups = optimizer.param_groups
        defaults = numeric_fields(optimizer.defaults)
        self.check_groups([str(_configured_name(group)) for group in groups if "name" in group])
        if "lr" in defaults:
            # As a float: a tensor here is shared with the groups, whose rates are set in place.
            optimizer.defaults["lr"] = defaults["lr"]
        optimizer_name = type(optimizer).__name__
        self._assignments = [self._plan_group(group, defaults, optimizer_name) for group in groups]

        rates = {}
        for index, group in enumerate(groups):
            _, column, scale = self._assignments[index][0]  # the rate comes first
            # The norms and biases that were split off a group have its rate, and its column.
            name = group.get("rate_of", group.get("name", index))
            rates[f"group_lr_{name}"] = (column, scale)
        self._scaled_rates = {
            name: (column, scale) for name, (column, scale) in rates.items() if scale != 1
        }

    def _plan_group(
        self, group: dict[str, Any], defaults: Mapping[str, float], optimizer_name: str
    ) -> list[_Assignment]:
        """Return one group's assignments, and record its scales in the group."""
        settings = numeric_fields(group)
        name = _configured_name(group)
        assignments = []
        for field in ("lr", *self.curve.fields):
            if field not in settings:
                raise InputError("", f"sets {field}, which {optimizer_name} lacks")
            # Scheduling overwrites the value that the scale comes from. So the scale is worked out
            # once and kept in the group, where the optimizer's `state_dict` saves it.
            scale_key = f"{field}_scale"
            if scale_key not in group:
                scale = settings[field] / defaults[field] if defaults.get(field) else 1.0
                if field in _MOMENTUM_FIELDS and scale != 1:
                    raise InputError("", f"sets {field} for every group, so none may have its own")
                group[scale_key] = scale
            column = field
            if field == "lr" and name in self.curve.groups:
                column = f"lr_{name}"
            assignments.append((field, column, group[scale_key]))
        return assignments

    def apply(self, optimizer: Optimizer, step: int, first: int = 0) -> dict[str, float]:
        """Set the values of update `step` in the parameter groups, from the one at index `first`.

        Returns what is to be logged: `values`, and `group_lr_<name>` for each scaled rate.
        """
        groups = optimizer.param_groups
        if len(groups) != len(self._assignments):  # a group was added, as in unfreezing
            self.attach(optimizer)
        values = self.values(step)
        for column in self._rate_rules:
            check_rate(step, values[column])
        for index in range(first, len(groups)):
            for field, column, scale in self._assignments[index]:
                assign(groups[index], field, values[column] * scale)
        for name, (column, scale) in self._scaled_rates.items():
            values[name] = values[column] * scale
        return values

    def apply_to_new_groups(self, optimizer: Optimizer, step: int) -> dict[str, float]:
        """As `apply`, for any groups that have been added since it was last called."""
        first_new = len(self._assignments)
        if len(optimizer.param_groups) <= first_new:
            return {}
        return self.apply(optimizer, step, first_new)

    def observe(self, step: int, value: float) -> None:
        """Show plateau its metric, as measured after `step` updates. It is ignored in warmup."""
        if self.plateau and step >= self.curve.warmup:
            self._plateau_state = self.plateau.observe(self._plateau_state, value, self._peak)

    def on_step_start(self, engine: Engine) -> None:
        """Set the values of the coming update, and log them."""
        engine.record.update(self.apply(engine.optimizer, engine.step))

    def after_new_groups(self, engine: Engine) -> None:
        """Set the values of groups that were added since this update began, and of no others."""
        engine.record.update(self.apply_to_new_groups(engine.optimizer, engine.step))

    def after_new_data(self) -> None:
        """Keep plateau's cuts, and forget the metric's values on the old data."""
        self._plateau_state = PlateauState(factor=self._plateau_state.factor)

    def on_eval_end(self, engine: Engine, metrics: Mapping[str, float]) -> None:
        """Show plateau the metric that it watches."""
        if self.plateau:
            value = self.plateau.watched.value_in("scheduler.monitor", metrics)
            self.observe(engine.step, value)

    def state_dict(self) -> dict[str, Any]:
        """Return plateau's state and the monitor that it is about; None for other schedules."""
        if not self.plateau:
            return {"plateau": None}
        return {"plateau": {**asdict(self._plateau_state), "watching": str(self.plateau.watched)}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore as much of plateau's state as applies: a branch may have changed the schedule."""
        saved = dict(state["plateau"] or {})
        if not (self.plateau and saved):
            self._plateau_state = PlateauState()
            return
        saved_monitor = saved.pop("watching")
        if saved_monitor == str(self.plateau.watched):
            self._plateau_state = PlateauState(**saved)
        else:  # a branch that watches another metric keeps only the cuts made so far
            self._plateau_state = PlateauState(factor=saved["factor"])


def _configured_name(group: Mapping[str, Any]) -> Any:
    """Return the name that the config gives a group. `layer_decay` splits one into several."""
    return group.get("part_of", group.get("name"))
