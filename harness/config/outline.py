"""The rates that a config's parameters will get, as far as they are known without its model."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise

from harness.config.instantiate import instantiate_as
from harness.config.plan import Plan
from harness.errors import check_float, prefix_keys
from harness.hooks import Thaw
from harness.schedules.survey import Survey

_DEPTHS = (1, 4, 8)


class Outline:
    """The scheduled values, and the rates that follow from them in groups, layers and thaws."""

    def __init__(self, plan: Plan) -> None:
        self.scheduler = plan.scheduler()
        self.clock, optimizer = self.scheduler.clock, plan.config["optimizer"]
        self.survey = Survey.of(self.scheduler.curve, self.clock.total)
        self.derived: dict[str, tuple[str, float, int]] = {}
        """Each is a scheduled value times a scale, from some update on."""
        self.notes: list[str] = []
        self._marks = dict(self.survey.landmarks())
        for before, leg in pairwise(self.clock.segments):
            if leg.batch_size != before.batch_size:
                self._mark(leg.step, "batch")
        groups = optimizer.get("groups")
        for name, rule in groups.items() if isinstance(groups, Mapping) else ():
            if isinstance(rule, Mapping) and rule.get("lr_scale", 1) != 1:
                own = f"lr_{name}" if name in self.scheduler.curve.groups else "lr"
                scale = check_float(f"optimizer.groups.{name}.lr_scale", rule["lr_scale"])
                self.derived[f"group_lr_{name}"] = (own, scale, 0)
        if decay := optimizer.get("layer_decay"):
            self.derived |= {f"lr_{depth}_down": ("lr", decay**depth, 0) for depth in _DEPTHS}
            self.notes.append(
                f"layer_decay: the head runs at lr, and each layer at {decay:g} times the one "
                "above. lr_4_down is four layers below the head."
            )
        for name, node in plan.config["hooks"].items():
            if isinstance(node, Mapping) and node.get("_target_") == "harness.hooks.Thaw":
                self._add_thaw(name, instantiate_as(Thaw, node, f"hooks.{name}"))

    def values(self, step: int) -> dict[str, float]:
        own = self.scheduler.values(step)
        return own | {
            name: own[of] * scale * (step >= since)
            for name, (of, scale, since) in self.derived.items()
        }

    def landmarks(self) -> list[tuple[int, str]]:
        return sorted(self._marks.items())

    def _add_thaw(self, name: str, hook: Thaw) -> None:
        with prefix_keys(f"hooks.{name}"):
            step = hook.thaws_at(self.clock)
        self.derived[f"lr_{name}"] = ("lr", 1, step)
        what = hook.match if isinstance(hook.match, str) else ", ".join(map(str, hook.match or ()))
        self.notes.append(f"{name}: {what or 'all but the head'} is frozen until update {step:,}.")
        self._mark(step, name)

    def _mark(self, step: int, name: str) -> None:
        if step < self.clock.total:
            self._marks[step] = ", ".join(filter(None, [self._marks.get(step), name]))
