"""The hook that assigns a schedule's values to the optimizer."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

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


class Scheduler(BuiltIn):
    """Computes the values of update k from k. Preview, training and resume all call `values`."""

    def __init__(self, schedule: Schedule, frame: Frame) -> None:
        self.curve, self.clock = schedule.curve(frame), frame.clock
        self.plateau = schedule if isinstance(schedule, Plateau) else None
        self.shareable = self.plateau is None
        self.guessed = False
        """Whether nothing says which way plateau's metric is better."""
        self._frame, self._state = frame, PlateauState()
        self._rates = {"lr": self.curve.at, **{f"lr_{n}": r for n, r in self.curve.groups.items()}}
        self._targets: list[list[tuple[str, str, float]]] = []
        self._scaled: dict[str, tuple[str, float]] = {}

    def values(self, step: int) -> dict[str, float]:
        """`lr`, `lr_<group>` and the other scheduled fields, before any group's scale."""
        values = {name: rule(step) * self._state.factor for name, rule in self._rates.items()}
        for name, rule in self.curve.fields.items():
            values[name] = rule(step)
        if (pace := self.clock.batch_schedule) and pace.varies:
            values["batch_size"] = pace.segment(step).batch_size
        return values

    def watching(self, *stated: object) -> Scheduler:
        """Have plateau take its direction from these monitors, unless it has its own."""
        if plateau := self.plateau:
            try:
                watched = Monitor.parse("scheduler.mode", plateau.stated, stated)
            except InputError:
                watched, self.guessed = plateau.watched, True
            self.plateau = replace(plateau, monitor=watched.metric, mode=watched.mode)
        return self

    @property
    def has_observed(self) -> bool:
        return self._state != PlateauState()

    def check_groups(self, names: Collection[str]) -> None:
        for name in self.curve.groups.keys() - set(names):
            cause = f"the optimizer has no group of that name. {suggest(name, names)}"
            raise FullKeyError(f"scheduler.groups.{name}", cause)

    def attach(self, optimizer: Optimizer) -> None:
        """Work out what each group takes: a value, times its share of the optimizer's own."""
        groups, defaults = optimizer.param_groups, numeric_fields(optimizer.defaults)
        self.check_groups([str(_rule_of(group)) for group in groups if "name" in group])
        if "lr" in defaults:  # a tensor there would be overwritten with the group's
            optimizer.defaults["lr"] = defaults["lr"]
        self._targets = []
        for group in groups:
            own, targets = numeric_fields(group), []
            for field in ("lr", *self.curve.fields):
                if field not in own:
                    raise InputError("", f"sets {field}, which {type(optimizer).__name__} lacks")
                share = own[field] / defaults[field] if defaults.get(field) else 1.0
                if (
                    field in ("momentum", "beta1", "beta2")
                    and f"{field}_scale" not in group
                    and share != 1
                ):
                    raise InputError("", f"sets {field} for every group, so none may have its own")
                has_own = field == "lr" and _rule_of(group) in self.curve.groups
                column = f"lr_{_rule_of(group)}" if has_own else field
                targets.append((field, column, group.setdefault(f"{field}_scale", share)))
            self._targets.append(targets)
        rates = {str(g.get("name", i)): self._targets[i][0][1:] for i, g in enumerate(groups)}
        self._scaled = {f"group_lr_{name}": rate for name, rate in rates.items() if rate[1] != 1}

    def apply(self, optimizer: Optimizer, step: int, first: int = 0) -> dict[str, float]:
        """Assign to the groups from `first` on. Returns `values`, and each scaled group's rate."""
        if len(optimizer.param_groups) != len(self._targets):  # a group was added: unfreezing
            self.attach(optimizer)
        values = self.values(step)
        for name in self._rates:
            check_rate(step, values[name])
        for group, targets in zip(
            optimizer.param_groups[first:], self._targets[first:], strict=True
        ):
            for field, column, scale in targets:
                assign(group, field, values[column] * scale)
        for name, (column, scale) in self._scaled.items():
            values[name] = values[column] * scale
        return values

    def observe(self, step: int, value: float) -> None:
        """Show plateau the metric, as measured after `step` updates."""
        if self.plateau and step >= self.curve.warmup:
            peak = self.curve.peak or self._frame.peak
            self._state = self.plateau.observe(self._state, value, peak)

    def on_step_start(self, engine: Engine) -> None:
        engine.record.update(self.apply(engine.optimizer, engine.step))

    def after_new_groups(self, engine: Engine) -> None:
        if len(engine.optimizer.param_groups) > len(self._targets):
            engine.record.update(self.apply(engine.optimizer, engine.step, len(self._targets)))

    def after_new_data(self) -> None:
        self._state = PlateauState(self._state.factor)

    def on_eval_end(self, engine: Engine, metrics: Mapping[str, float]) -> None:
        if self.plateau:
            self.observe(engine.step, self.plateau.watched.among("scheduler.monitor", metrics))

    def state_dict(self) -> dict[str, Any]:
        if not self.plateau:
            return {"plateau": None}
        watching = str(self.plateau.watched)
        return {"plateau": {**asdict(self._state), "watching": watching}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own, saved = self.state_dict()["plateau"], dict(state["plateau"] or {})
        if not (own and saved):
            self._state = PlateauState()
        elif saved.pop("watching") == own["watching"]:
            self._state = PlateauState(**saved)
        else:  # a branch that watches another metric keeps only the cuts made so far
            self._state = PlateauState(saved["factor"])


def _rule_of(group: Mapping[str, Any]) -> Any:
    """The name that a schedule knows it by: `layer_decay` splits a group into several."""
    return group.get("part_of", group.get("name"))
