"""Hand a sweep's unfinished jobs to Hydra's launcher."""

from __future__ import annotations

import copy
import logging
import os
import secrets
import shutil
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, cast

from hydra.core.plugins import Plugins
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from harness.build import Plan
from harness.config.app import App, Job
from harness.config.overrides import as_typed, key_of, literal, quoted
from harness.errors import InputError, one_of
from harness.runs.folder import NOT_RUN, Config, Result, RunFolder, locked
from harness.runs.reopen import refuse_changed_inputs
from harness.runs.settings import digest
from harness.shell import short
from harness.sweeps.folder import SweepFolder
from harness.sweeps.jobs import Interrupted, Jobs, family

log = logging.getLogger(__name__)


@dataclass
class Sweep:
    app: App
    composed: DictConfig
    folder: SweepFolder
    signal: int = 0
    """The signal that stopped it, if one did."""
    names: Collection[str] = ()
    """The jobs of this grid."""
    settings: Mapping[str, Any] | None = None
    """Their `sweep` section, which may be newer than the one in their folders."""

    def __post_init__(self) -> None:
        hydra = self.composed.hydra
        if cast(Config, OmegaConf.to_container(hydra.sweep))["subdir"] != "${hydra.job.num}":
            raise InputError(
                "hydra.sweep.subdir", "can't be set: a restart finds jobs by their names"
            )
        if "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
            raise InputError("-m", "torchrun trains one run. For a sweep use hydra/launcher=joblib")
        if RunFolder(self.folder.path).exists():
            raise InputError(self.folder.path, "holds a single run. Use another folder for a sweep")
        where = literal(str(self.folder.path))
        with read_write(hydra):
            hydra.mode, hydra.sweep.dir = RunMode.MULTIRUN, where
            # Launchers compose each job anew, from these.
            kept = [o for o in as_typed(hydra.overrides.hydra) if key_of(o) != "hydra.sweep.dir"]
            hydra.overrides.hydra = [
                *kept,
                "hydra.mode=MULTIRUN",
                f"hydra.sweep.dir={quoted(where)}",
            ]
        self.launcher: str = hydra.launcher._target_.rpartition(".")[2]
        self.context = self.app.context(self.composed)

    @property
    def is_search(self) -> bool:
        return not self.composed.hydra.sweeper._target_.endswith(".BasicSweeper")

    def run_grid(self, launch: Mapping[str, Any]) -> None:
        """Make a folder for each point of the grid, then run those that aren't over."""
        points = self.app.grid(self.composed)
        fixed = set(points[0]).intersection(*points)
        jobs: dict[str, tuple[str, Job]] = {}
        refusals: dict[str, InputError] = {}
        units: dict[str, Any] = {}
        for overrides, job in zip(points, self.app.jobs(self.composed, points), strict=True):
            swept, code = [o for o in overrides if o not in fixed], digest(job.config)
            if code in jobs:
                raise InputError(" ".join(swept), "is the same run as another job of the grid")
            name = self.folder.job_name(job.config, swept)
            jobs[code] = name, job
            try:
                data = repr(job.config.get("data"))
                plan = Plan(job.config, units.get(data))
                units[data] = plan.units
                plan.check(job.chosen)
            except InputError as error:
                refusals[name] = error
                continue
            if inputs := self.folder.run(name).result().inputs:
                refuse_changed_inputs(inputs, plan.files())
        if len(refusals) == len(jobs):
            raise next(iter(refusals.values()))
        if tune := job.config["sweep"].get("tune"):
            one_of("sweep.tune", tune, map(key_of, points[0]))
        self.names = {name for name, _ in jobs.values()}
        with self.held(launch):
            for name, job in jobs.values():
                folder = self._created(name, job)
                if name in refusals and not folder.result().over:
                    folder.write_failure(folder.result(), str(refusals[name]))
                    log.warning("%s will not run: %s", name, refusals[name])
            self._launch(
                {name: job.config for name, job in jobs.values() if name not in refusals}, launch
            )

    def resume(self, configs: Mapping[str, Config], launch: Mapping[str, Any]) -> None:
        with self.held(launch):
            self._launch(configs, launch)

    def _created(self, name: str, job: Job) -> RunFolder:
        folder = self.folder.run(name)
        if not folder.exists():
            folder.path.mkdir(exist_ok=True)
            folder.create(job.config, job.launch)
        return folder

    @contextmanager
    def held(self, launch: Mapping[str, Any]) -> Iterator[None]:
        with locked(self.folder.path):
            self.folder.record(launch)
            self.folder.scratch.mkdir(exist_ok=True)
            self.context.callbacks.on_multirun_start(
                config=self.composed, config_name=self.app.name
            )
            yield
            if all(run.result().status != "stopped" for run in self.folder.runs()):
                shutil.rmtree(self.folder.scratch)

    def jobs(self, configs: Mapping[str, Config], launch: Mapping[str, Any]) -> Jobs:
        local = self.launcher in ("BasicLauncher", "JoblibLauncher")
        families = {name: family(config) for name, config in configs.items()}
        return Jobs(
            self.folder,
            configs,
            families,
            launch,
            secrets.token_hex(8),
            os.getpid() if local else None,
        )

    @contextmanager
    def supervising(self, jobs: Jobs) -> Iterator[None]:
        with jobs.supervised() as stop, suppress(Interrupted):
            yield
        self.signal = stop.number or jobs.signalled()

    def _launch(self, configs: Mapping[str, Config], launch: Mapping[str, Any]) -> None:
        jobs = self.jobs(configs, launch)
        before = {name: self.folder.run(name).result() for name in configs}
        pending = [name for name, result in before.items() if not result.over]
        self.settings = next(iter(configs.values()), {}).get("sweep")
        log.info(
            "%d jobs, %d of them to run, in %s", len(configs), len(pending), short(self.folder.path)
        )
        # Siblings wait for each other at forks, so each family's first job goes before any second.
        seen: Counter[str] = Counter()
        turns = {}
        for name in pending:
            turns[name] = seen[jobs.families[name]]
            seen[jobs.families[name]] += 1
        batches = [sorted(pending, key=turns.__getitem__)] if pending else []
        with self.supervising(jobs):
            while batches and not jobs.signalled():
                batch = batches.pop(0)
                try:
                    self._send(jobs, batch)
                except BrokenExecutor:
                    batches[:0] = self._after_a_death(batch, before)

    def _after_a_death(self, batch: list[str], before: Mapping[str, Result]) -> list[list[str]]:
        """A dead worker takes joblib's pool with it. Any job it may have had is tried alone."""
        now = {name: self.folder.run(name).result() for name in batch}
        if len(batch) == 1:
            if not (result := now[batch[0]]).over:
                cause = "its worker died, perhaps for lack of memory"
                self.folder.run(batch[0]).write_failure(result, cause)
            return []
        log.warning("a worker died. Starting the others again")
        suspects = [n for n in batch if now[n].status == "stopped" and now[n] is not NOT_RUN]
        waiting = [n for n in batch if n not in suspects and now[n] == before[n]]
        if len(waiting) == len(batch):
            suspects, waiting = waiting[:1], waiting[1:]
        return [*([name] for name in suspects), *([waiting] if waiting else [])]

    def _send(self, jobs: Jobs, names: list[str]) -> None:
        composed = copy.deepcopy(self.composed)
        if self.launcher == "JoblibLauncher":
            _share_out_cores(composed.hydra.launcher, len(jobs.configs))
        launcher = Plugins.instance().instantiate_launcher(
            config=composed, hydra_context=self.context, task_function=jobs
        )
        folders = [self.folder.run(name) for name in names]
        overrides = [
            [*f.launch()["overrides"], f"hydra.sweep.subdir={quoted(f.path.name)}"] for f in folders
        ]
        launcher.launch(overrides, initial_job_idx=0)


def _share_out_cores(launcher: DictConfig, jobs: int) -> None:
    """joblib gives each worker an equal share of the threads, so start no worker without a job."""
    from joblib import cpu_count

    with read_write(launcher):
        if launcher.batch_size == "auto":  # it would queue several jobs behind one worker
            launcher.batch_size = "1"
        if launcher.n_jobs == -1:  # at 1, joblib would run jobs in this process
            launcher.n_jobs = max(2, min(cpu_count(), jobs))
