"""An `Outline` gives the rates of a run, as far as they are known without building its model."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from harness.config.extra_optimizers import extra_schedulers
from harness.config.instantiate import instantiate_as
from harness.config.plan import Plan
from harness.errors import check_float, prefix_keys
from harness.hooks import Thaw
from harness.hooks.extra_scheduler import ExtraScheduler
from harness.schedules.survey import Survey

# With layer decay, the rates are shown at these numbers of layers below the head.
_SHOWN_DEPTHS = (1, 4, 8)


class DerivedRate(NamedTuple):
    """A rate that is the scheduled value `source` times `scale`, and 0 before `first_step`."""

    source: str
    scale: float
    first_step: int = 0


class Outline:
    """A run's scheduled values, with the rates that its groups, layer decay and thaws imply."""

    def __init__(self, plan: Plan) -> None:
        self.scheduler = plan.scheduler()
        self.clock = self.scheduler.clock
        self.survey = Survey.of(self.scheduler.curve, self.clock.total)
        self.derived: dict[str, DerivedRate] = {}
        self.notes: list[str] = []
        """Sentences that explain the derived rates."""
        self._landmarks = dict(self.survey.landmarks())

        for previous, segment in pairwise(self.clock.segments):
            if segment.batch_size != previous.batch_size:
                self._add_landmark(segment.step, "batch")
        optimizer = plan.config["optimizer"]
        if isinstance(optimizer.get("groups"), Mapping):
            self._add_groups(optimizer["groups"])
        if optimizer.get("layer_decay"):
            self._add_layer_decay(optimizer["layer_decay"])
        self.extra_schedulers = extra_schedulers(plan)
        for extra in self.extra_schedulers:
            self._add_extra_optimizer(extra)
        for name, node in plan.config["hooks"].items():
            if isinstance(node, Mapping) and node.get("_target_") == "harness.hooks.Thaw":
                self._add_thaw(name, instantiate_as(Thaw, node, f"hooks.{name}"))

    def values(self, step: int) -> dict[str, float]:
        """Return every scheduled value and derived rate at an update, by name."""
        scheduled = self.scheduler.values(step)
        values = dict(scheduled)
        for name, rate in self.derived.items():
            has_begun = step >= rate.first_step
            values[name] = scheduled[rate.source] * rate.scale if has_begun else 0.0
        for extra in self.extra_schedulers:
            values.update(extra.values(step))
        return values

    @property
    def other_rates(self) -> list[str]:
        """The names of the rates that are drawn together with `lr`."""
        return [*self.derived, *(f"lr_{extra.name}" for extra in self.extra_schedulers)]

    def landmarks(self) -> list[tuple[int, str]]:
        """Return the updates at which something changes, in order, each with a label."""
        return sorted(self._landmarks.items())

    def _add_groups(self, groups: Mapping[str, Any]) -> None:
        for name, group in groups.items():
            if isinstance(group, Mapping) and group.get("lr_scale", 1) != 1:
                source = f"lr_{name}" if name in self.scheduler.curve.groups else "lr"
                scale = check_float(f"optimizer.groups.{name}.lr_scale", group["lr_scale"])
                self.derived[f"group_lr_{name}"] = DerivedRate(source, scale)

    def _add_layer_decay(self, decay: float) -> None:
        for depth in _SHOWN_DEPTHS:
            self.derived[f"lr_{depth}_down"] = DerivedRate("lr", decay**depth)
        self.notes.append(
            f"layer_decay: the head runs at lr, and each layer at {decay:g} times the one "
            "above. lr_4_down is four layers below the head."
        )

    def _add_thaw(self, name: str, hook: Thaw) -> None:
        with prefix_keys(f"hooks.{name}"):
            step = hook.thaws_at(self.clock)
        self.derived[f"lr_{name}"] = DerivedRate("lr", 1, step)
        patterns = [hook.match] if isinstance(hook.match, str) else hook.match or []
        frozen = ", ".join(map(str, patterns)) or "all but the head"
        self.notes.append(f"{name}: {frozen} is frozen until update {step:,}.")
        self._add_landmark(step, name)

    def _add_extra_optimizer(self, extra: ExtraScheduler) -> None:
        period = "each update" if extra.every == 1 else f"one update in {extra.every:,}"
        self.notes.append(f"{extra.name}: steps in {period}, from update {extra.start:,} on.")
        if extra.start:
            self._add_landmark(extra.start, f"{extra.name} starts")
        for step, label in Survey.of(extra.scheduler.curve, self.clock.total).landmarks():
            if step > extra.start and step not in self._landmarks:
                self._add_landmark(step, f"{extra.name}: {label}")

    def _add_landmark(self, step: int, label: str) -> None:
        if step >= self.clock.total:
            return
        if self._landmarks.get(step):
            label = f"{self._landmarks[step]}, {label}"
        self._landmarks[step] = label
