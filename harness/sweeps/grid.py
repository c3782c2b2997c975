"""A sweep's jobs, by the names of their folders."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from harness.clock import Clock
from harness.config.app import Job
from harness.config.plan import Plan
from harness.errors import InputError
from harness.store.changes import family
from harness.sweeps.forks import fork_steps


@dataclass
class Grid:
    """It plans each job once, and looks up each data's size once."""

    jobs: dict[str, Job] = field(default_factory=dict)
    refusals: dict[str, InputError] = field(default_factory=dict)
    """Why some of them can't run."""
    _plans: dict[str, Plan] = field(default_factory=dict)
    _units: dict[str, Clock] = field(default_factory=dict)

    @property
    def runnable(self) -> list[str]:
        return [name for name in self.jobs if name not in self.refusals]

    def plan(self, name: str) -> Plan:
        if name not in self._plans:
            data = repr(self.jobs[name].config.get("data"))
            self._plans[name] = self.jobs[name].plan(self._units.get(data))
            self._units[data] = self._plans[name].units
        return self._plans[name]

    def plans(self, names: list[str]) -> dict[str, Plan]:
        """Of those that have a schedule and a length. Any other fails by itself."""
        found = {}
        for name in names:
            with suppress(InputError):
                plan = self.plan(name)
                plan.scheduler(), plan.timetable
                found[name] = plan
        return found

    @cached_property
    def families(self) -> dict[str, str]:
        return {name: family(self.jobs[name].config) for name in self.runnable}

    @cached_property
    def forks(self) -> dict[str, list[int]]:
        members = defaultdict(list)
        for name, code in self.families.items():
            if self.jobs[name].config["sweep"]["share_prefixes"]:
                members[code].append(name)
        shared = (fork_steps(self.plans(names)) for names in members.values() if len(names) > 1)
        return {name: steps for own in shared for name, steps in own.items()}
