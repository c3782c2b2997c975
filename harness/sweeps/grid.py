"""A sweep's jobs, by the names of their folders."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from harness.checks.plan import check_plan
from harness.clock import Clock
from harness.config.app import Job
from harness.config.overrides import key_of
from harness.config.plan import Plan
from harness.errors import InputError, check_choice
from harness.run.compatibility import refuse_changed_inputs
from harness.store.changes import config_hash, prefix_hash
from harness.store.sweep import SweepFolder
from harness.sweeps.forks import fork_steps
from harness.sweeps.moved import Moved


@dataclass
class Grid:
    """It plans each job once, and looks up each data's size once."""

    jobs: dict[str, Job] = field(default_factory=dict)
    refusals: dict[str, InputError] = field(default_factory=dict)
    """Why some of them can't run."""
    _plans: dict[str, Plan] = field(default_factory=dict)
    _units: dict[str, Clock] = field(default_factory=dict)

    @classmethod
    def of(cls, points: Sequence[Sequence[str]], jobs: Sequence[Job], folder: SweepFolder) -> Grid:
        """A job for each point, named and checked. It is refused whole only if no job can run."""
        grid, known, seen = cls(), folder.names(), set()
        fixed, codes = (
            set(points[0]).intersection(*points),
            [config_hash(job.config) for job in jobs],
        )
        moved = Moved(folder.run(known[code]) for code in sorted(known.keys() - codes))
        for overrides, job, code in zip(points, jobs, codes, strict=True):
            swept = [o for o in overrides if o not in fixed]
            if code in seen:
                raise InputError(" ".join(swept), "is the same run as another job of the grid")
            seen.add(code)
            name = (
                known.get(code)
                or moved.claim(job.config)
                or folder.job_name(job.config, swept, known)
            )
            grid.jobs[name] = job
            try:
                check_plan(plan := grid.plan(name))
            except InputError as error:
                grid.refusals[name] = error
                continue
            if inputs := folder.run(name).result().inputs:
                refuse_changed_inputs(inputs, plan.files())
        if len(grid.refusals) == len(grid.jobs):
            raise next(iter(grid.refusals.values()))
        if tune := job.config["sweep"].get("tune"):
            check_choice("sweep.tune", tune, map(key_of, points[0]))
        return grid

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
                plan.scheduler(), plan.intervals
                found[name] = plan
        return found

    @cached_property
    def families(self) -> dict[str, str]:
        return {name: prefix_hash(self.jobs[name].config) for name in self.runnable}

    def in_turns(self, names: Iterable[str]) -> list[str]:
        """Siblings wait for each other at forks, so every family's first job goes first."""
        seen: Counter[str] = Counter()
        turns = {}
        for name in names:
            turns[name] = seen[self.families[name]]
            seen[self.families[name]] += 1
        return sorted(turns, key=turns.__getitem__)

    @cached_property
    def forks(self) -> dict[str, list[int]]:
        members = defaultdict(list)
        for name, code in self.families.items():
            if self.jobs[name].config["sweep"]["share_prefixes"]:
                members[code].append(name)
        shared = (fork_steps(self.plans(names)) for names in members.values() if len(names) > 1)
        return {name: steps for own in shared for name, steps in own.items()}
