"""The further optimizers of a run, before they are built: a config's `optimizers` section."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness.clock import Duration
from harness.config.plan import Plan
from harness.config.suggestions import unknown_key
from harness.errors import InputError, check_int, check_list, prefix_keys
from harness.hooks.extra_scheduler import ExtraScheduler

_EXAMPLES = {
    "match": "discriminator.*",
    "optimizer": "{_target_: torch.optim.Adam, lr: 0.001}",
    "scheduler": "{_target_: harness.schedules.Constant}",
    "loss": "the name of a method of the task",
}
"""The keys that an entry must have."""
_KEYS = (*_EXAMPLES, "start", "every")


@dataclass(frozen=True, kw_only=True)
class ExtraPlan:
    """One further optimizer's settings."""

    name: str
    plan: Plan
    """The run's plan, with this optimizer and its schedule in the place of the main ones."""
    patterns: list[str]
    """The names of its parameters. Under `fit` there are none, since the optimizer holds them."""
    loss: Any
    """A method of the task, or its name."""
    start: Duration
    every: int

    @property
    def key(self) -> str:
        """Its place in a config."""
        return f"optimizers.{self.name}"

    def scheduler(self) -> ExtraScheduler:
        """Return a new hook that says when the optimizer steps, and at what rate."""
        with prefix_keys(self.key):
            scheduler = self.plan.scheduler()
            run_clock = self.plan.frame.clock
            start = run_clock.steps("start", self.start)
            start = start * scheduler.clock.total // run_clock.total  # a trial of `tune` is shorter
            return ExtraScheduler(self.name, scheduler, start, check_int("every", self.every))


def extra_plans(plan: Plan) -> list[ExtraPlan]:
    """Return the plan's further optimizers, in the order in which they step."""
    if plan.objects:
        extras = plan.objects.get("optimizers", {})
        return [_from_object(plan, name, extra) for name, extra in extras.items()]
    section = plan.config.get("optimizers") or {}
    if not isinstance(section, Mapping):
        raise InputError("optimizers", f"must map names to settings, not {section!r}")
    plans = []
    for name, entry in section.items():
        if entry is not None:  # null switches it off
            plans.append(_from_entry(plan, name, entry))
    return plans


def extra_schedulers(plan: Plan) -> list[ExtraScheduler]:
    """Return a new hook for each further optimizer, and refuse two columns of one name."""
    schedulers = [extra.scheduler() for extra in extra_plans(plan)]
    taken = set(plan.scheduler().values(0)) if schedulers else set()
    for scheduler in schedulers:
        for column in scheduler.values(0):
            if column in taken:
                cause = f"would log {column}, as a parameter group does. Rename one of them"
                raise InputError(scheduler.key, cause)
            taken.add(column)
    return schedulers


class ScheduledValues:
    """All that a run's schedules decide of an update. Jobs that agree on it make the same one."""

    def __init__(self, plan: Plan) -> None:
        self._main = plan.scheduler()
        self._extras = extra_schedulers(plan)
        self.shareable = self._main.shareable and all(extra.shareable for extra in self._extras)

    def at(self, step: int) -> dict[str, float]:
        """Return the values of the main optimizer, and of each further one that steps."""
        values = self._main.values(step)
        for extra in self._extras:
            values.update(extra.values(step))
            values[f"{extra.name} steps"] = extra.is_due(step)
        return values


def _from_object(plan: Plan, name: str, extra: Any) -> ExtraPlan:
    objects = {**plan.objects, "optimizer": extra.optimizer, "scheduler": extra.schedule}
    return ExtraPlan(
        name=_check_name(name),
        plan=Plan(plan.config, plan.units, objects=objects),
        patterns=[],
        loss=extra.loss,
        start=extra.start,
        every=extra.every,
    )


def _from_entry(plan: Plan, name: str, entry: Any) -> ExtraPlan:
    key = f"optimizers.{_check_name(name)}"
    _check_keys(key, entry)
    config = {**plan.config, "optimizer": entry["optimizer"], "scheduler": entry["scheduler"]}
    units = plan.units
    set_by_user = [k.removeprefix(f"{key}.") for k in plan.set_by_user if k.startswith(f"{key}.")]
    with prefix_keys(key):
        match = entry["match"]
        patterns = [match] if isinstance(match, str) else check_list("match", match)
        return ExtraPlan(
            name=name,
            plan=Plan(config, units, set_by_user),
            patterns=[str(pattern) for pattern in patterns],
            loss=entry["loss"],
            start=entry.get("start") or 0,
            every=1 if entry.get("every") is None else entry["every"],
        )


def _check_name(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[^\W\d]\w*", name):
        raise InputError("optimizers", f"{name!r} must be letters, digits and _, to name a column")
    return name


def _check_keys(key: str, entry: Any) -> None:
    if not isinstance(entry, Mapping):
        raise InputError(key, f"must be a mapping with {', '.join(_EXAMPLES)}, not {entry!r}")
    for name in entry:
        if name not in _KEYS:
            raise unknown_key(f"{key}.{name}", [f"{key}.{known}" for known in _KEYS])
    for name, example in _EXAMPLES.items():
        if entry.get(name) is None:
            raise InputError(f"{key}.{name}", f"is required, such as {example}")
    for name in ("optimizer", "scheduler"):
        if not isinstance(entry[name], Mapping):
            raise InputError(f"{key}.{name}", f"must be like {_EXAMPLES[name]}")
    for name in ("layer_decay", "head"):
        if entry["optimizer"].get(name) is not None:
            raise InputError(f"{key}.optimizer.{name}", "is for the main optimizer alone")
