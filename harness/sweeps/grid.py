"""A `Grid` holds a sweep's jobs, by the names of their folders."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from harness.checks.plan import check_plan
from harness.clock import Clock
from harness.config.app import Job
from harness.config.overrides import key_of, varying_overrides
from harness.config.plan import Plan
from harness.errors import InputError, check_name
from harness.run.compatibility import refuse_changed_inputs
from harness.store.changes import config_hash, prefix_hash
from harness.store.schema import Config
from harness.store.sweep import SweepFolder
from harness.sweeps.forks import fork_steps
from harness.sweeps.moved_inputs import UnclaimedRuns


class Grid:
    """A sweep's jobs by folder name, with their plans and the prefixes that they share.

    Each job is planned once, and each dataset's size is looked up once. The constructor takes jobs
    that have their names already. `Grid.of` names and checks new ones.
    """

    def __init__(self, jobs: Mapping[str, Job]) -> None:
        self.jobs = dict(jobs)
        self.refusals: dict[str, InputError] = {}
        """Why each job that can't run was refused."""
        self._plans: dict[str, Plan] = {}
        self._units_by_data: dict[str, Clock] = {}

    @classmethod
    def of(
        cls,
        jobs: Sequence[Job],
        folder: SweepFolder,
        points: Sequence[Sequence[str]] | None = None,
    ) -> Grid:
        """Name and check jobs. One that `folder` holds already keeps its name there.

        A new job is named after the overrides that set its point apart from the other `points`,
        which default to the overrides of the jobs' launches. A job that fails its checks is only
        noted in `refusals`, unless all of them fail.
        """
        if not jobs:
            raise InputError("jobs", "a sweep needs at least one")
        points = points or [job.launch.overrides for job in jobs]
        hashes = [config_hash(job.config) for job in jobs]
        stored_names = folder.names()
        unclaimed_hashes = sorted(stored_names.keys() - hashes)
        unclaimed = UnclaimedRuns(folder.run(stored_names[digest]) for digest in unclaimed_hashes)

        grid = cls({})
        seen_hashes = set()
        for job, digest, swept in zip(jobs, hashes, varying_overrides(points), strict=True):
            if digest in seen_hashes:
                raise InputError(" ".join(swept), "is the same run as another job of the grid")
            seen_hashes.add(digest)
            name = (
                stored_names.get(digest)
                or unclaimed.claim(job.config)
                or folder.job_name(job.config, swept, stored_names)
            )
            grid._add_and_check(name, job, folder)

        if len(grid.refusals) == len(grid.jobs):
            raise next(iter(grid.refusals.values()))
        tuned_key = jobs[-1].config["sweep"].get("tune")
        if tuned_key:
            check_name("sweep.tune", tuned_key, map(key_of, points[0]))
        return grid

    def _add_and_check(self, name: str, job: Job, folder: SweepFolder) -> None:
        self.jobs[name] = job
        try:
            plan = self.plan(name)
            check_plan(plan)
        except InputError as error:
            self.refusals[name] = error
            return
        earlier_inputs = folder.run(name).result().inputs
        if earlier_inputs:
            refuse_changed_inputs(earlier_inputs, plan.files())

    @property
    def runnable(self) -> list[str]:
        """The names of the jobs that were not refused."""
        return [name for name in self.jobs if name not in self.refusals]

    @property
    def sweep_settings(self) -> Config | None:
        """The `sweep` section of the first job's config, if there is a job."""
        return next((job.config["sweep"] for job in self.jobs.values()), None)

    def plan(self, name: str) -> Plan:
        """Return a job's plan."""
        if name not in self._plans:
            job = self.jobs[name]
            data = repr(job.config.get("data"))
            self._plans[name] = job.plan(self._units_by_data.get(data))
            units = self._plans[name].units
            if not units.sampled:  # a sampler's epochs depend on the seed
                self._units_by_data[data] = units
        return self._plans[name]

    def valid_plans(self, names: Iterable[str]) -> dict[str, Plan]:
        """Return the plans of those of the jobs whose schedule and length can be worked out."""
        plans = {}
        for name in names:
            try:
                plan = self.plan(name)
                plan.scheduler()
                _ = plan.intervals
            except InputError:
                continue  # the job will fail by itself, and say why
            plans[name] = plan
        return plans

    @cached_property
    def prefix_hashes(self) -> dict[str, str]:
        """A hash for each runnable job, which is equal for jobs that may share a prefix."""
        return {name: prefix_hash(self.jobs[name].config) for name in self.runnable}

    def launch_order(self, names: Iterable[str]) -> list[str]:
        """Sort jobs so that those with different prefixes take turns.

        Jobs with a common prefix wait for the one that computes it, which would idle their workers.
        """
        seen: Counter[str] = Counter()
        turns = {}
        for name in names:
            prefix = self.prefix_hashes[name]
            turns[name] = seen[prefix]
            seen[prefix] += 1
        return sorted(turns, key=lambda name: turns[name])

    @cached_property
    def forks(self) -> dict[str, list[int]]:
        """The updates at which each job parts from another, for the jobs that share prefixes."""
        names_by_prefix = defaultdict(list)
        for name, prefix in self.prefix_hashes.items():
            if self.jobs[name].config["sweep"]["share_prefixes"]:
                names_by_prefix[prefix].append(name)
        forks: dict[str, list[int]] = {}
        for names in names_by_prefix.values():
            if len(names) > 1:
                forks |= fork_steps(self.valid_plans(names))
        return forks
