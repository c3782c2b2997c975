"""Hand a sweep's unfinished jobs to Hydra's launcher."""

from __future__ import annotations

import copy
import logging
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from hydra.core.plugins import Plugins
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from harness.config.app import PILOTS_EVALUATE, App, Job
from harness.config.overrides import as_typed, key_of, literal, quoted
from harness.config.recompose import Recomposing
from harness.errors import InputError
from harness.report.entries import read_entries
from harness.report.ranking import Ranking
from harness.report.text import format_report
from harness.report.write import write_report
from harness.run.context import Pause
from harness.run.resume import config_to_resume
from harness.store.folder import RunFolder, locked, outlives_its_holder
from harness.store.schema import Config, Result
from harness.store.sweep import SweepFolder
from harness.sweeps import launchers
from harness.sweeps.crew import Crew
from harness.sweeps.grid import Grid
from harness.sweeps.jobs import Interrupted, Jobs, Order
from harness.sweeps.rounds import rounds
from harness.system.process import working_in
from harness.system.shell import short_path

log = logging.getLogger(__name__)


class Sweep:
    """One start of a sweep: it makes the jobs' folders, launches those not over, and reports."""

    def __init__(
        self, app: App, composed: DictConfig, path: Path, overrides: list[str], crew: Crew | None
    ) -> None:
        self.crew = crew
        self.app, self.composed, self.folder = app, composed, SweepFolder(path)
        self.launch = replace(app.launch([]), overrides=overrides)
        self.signal = 0
        """The signal that stopped it, if one did."""
        self._grid = Grid()
        hydra = composed.hydra
        if cast(Config, OmegaConf.to_container(hydra.sweep))["subdir"] != "${hydra.job.num}":
            raise InputError(
                "hydra.sweep.subdir", "can't be set: a restart finds jobs by their names"
            )
        self.launcher = launchers.kind_of(composed)
        if crew and self.launcher != "basic":
            raise InputError(
                "hydra/launcher", "the ranks take a sweep's jobs in turn, so they need no launcher"
            )
        if RunFolder(self.folder.path).exists():
            raise InputError(self.folder.path, "holds a single run. Use another folder for a sweep")
        for taken in self.folder.foreign_files():
            raise InputError(
                taken, "is not a sweep's, and would be overwritten. Use another folder"
            )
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
        self.context = self.app.context(self.composed)

    @classmethod
    def reopened(
        cls, app: App, folder: SweepFolder, hydras: Sequence[str], crew: Crew | None
    ) -> Sweep:
        """As it was last started. `hydras` override Hydra's own settings, such as the launcher."""
        launch = folder.launch()
        replaced = tuple(key_of(override).replace("/", ".") for override in hydras)
        kept = [o for o in launch.overrides if not key_of(o).replace("/", ".").startswith(replaced)]
        with working_in(launch.cwd):
            sweep = cls(app, app.compose([*kept, *hydras]), folder.path, launch.overrides, crew)
        sweep.launch = launch
        return sweep

    @property
    def is_search(self) -> bool:
        return not self.composed.hydra.sweeper._target_.endswith(".BasicSweeper")

    def grid(self) -> Grid:
        points = self.app.grid(self.composed)
        jobs = list(self.app.jobs(self.composed, points))
        grid = Grid.of(points, jobs, self.folder)
        if jobs[0].config["sweep"].get("pilots") and "trainer.eval_every=null" in points[0]:
            log.warning(
                "trainer.eval_every: pilots are run for their curves, so null is %s",
                PILOTS_EVALUATE,
            )
        return grid

    def stored_jobs(self, overrides: Sequence[str]) -> Grid:
        """Every job in the folder, under the `sweep` settings of its last start."""
        grid, typed = Grid(), set(map(key_of, overrides))
        latest = (
            cast(Config, OmegaConf.to_container(self.composed.sweep))
            if self.launch.overrides
            else {}
        )
        for run in self.folder.runs():
            config = config_to_resume(self.app, run, overrides)
            if "halving" in latest and "sweep.halving" not in typed:
                config["sweep"] = {**config["sweep"], "halving": latest["halving"]}
            grid.jobs[run.path.name] = Job(config, run.launch())
        return grid

    def run(self, grid: Grid) -> None:
        """Train the jobs that aren't over."""
        self._grid = grid
        jobs, names = self.jobs(), grid.runnable
        with working_in(self.launch.cwd), self.held():
            self._make_folders(grid)
            left = sum(not self.folder.run(name).result().over for name in names)
            log.info(
                "%d jobs, %d of them to run, in %s", len(names), left, short_path(self.folder.path)
            )
            with self.supervising(jobs):
                for pauses in rounds(grid, self.folder):
                    batches = launchers.Batches(
                        self.launcher, self.folder, self._ordered(jobs, pauses)
                    )
                    while batches.left and not jobs.signalled():
                        with batches.next() as (overrides, returned):
                            returned += self._launcher(jobs).launch(overrides, 0)
                    if jobs.signalled():
                        break

    def _ordered(self, jobs: Jobs, pauses: Mapping[str, Pause | None]) -> list[str]:
        """Give each job that isn't over its order. Returns them, in the order to launch them."""
        grid = self._grid
        pending = [name for name in pauses if not self.folder.run(name).result().over]
        for name in pending:
            forks = [] if self.crew else grid.forks.get(name, [])
            jobs.give(name, Order(grid.jobs[name].config, forks, *pauses[name] or ()))
        return grid.in_turns(pending)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Write the report however the work ends, unless it is refused."""
        try:
            yield
        except InputError:
            raise
        except BaseException:
            self._report()
            raise
        self._report()

    def results(self) -> list[Result]:
        """Jobs that an earlier, different grid left in the folder are reported but not judged."""
        runs = [self.folder.run(name) for name in self._grid.jobs] or self.folder.runs()
        return [run.result() if run.exists() else Result(status="failed") for run in runs]

    def _report(self) -> None:
        if not self.folder.runs():
            return
        entries = read_entries([self.folder.path])
        monitor = next(filter(None, (entry.result.monitor for entry in entries)), None)
        # The grid's `sweep` section may be newer than the one in the jobs' folders.
        settings = next((job.config["sweep"] for job in self._grid.jobs.values()), None)
        ranking = Ranking(entries, monitor, configured=settings)
        write_report(ranking, self.folder.path)
        print(format_report(ranking, self.folder.path))
        self.context.callbacks.on_multirun_end(config=self.composed, config_name=self.app.name)

    def _make_folders(self, grid: Grid) -> None:
        for name, job in grid.jobs.items():
            folder = self.folder.run(name)
            if not folder.exists():
                folder.path.mkdir(exist_ok=True)
                folder.create(job.config, job.launch)
            if name in grid.refusals and not folder.result().over:
                folder.write_failure(folder.result(), str(grid.refusals[name]))
                log.warning("%s will not run: %s", name, grid.refusals[name])

    @contextmanager
    def held(self) -> Iterator[None]:
        with locked(self.folder.path):
            self.folder.record(self.launch)
            self.folder.scratch.mkdir(exist_ok=True)
            for lock in filter(outlives_its_holder, self.folder.scratch.glob("*.lock")):
                lock.unlink()
            self.context.callbacks.on_multirun_start(
                config=self.composed, config_name=self.app.name
            )
            yield
            if all(run.result().status != "stopped" for run in self.folder.runs()):
                shutil.rmtree(self.folder.scratch)

    def jobs(self) -> Jobs:
        local = self.launcher in ("basic", "joblib")
        return Jobs(
            self.folder,
            self.launch.cwd,
            secrets.token_hex(8),
            os.getpid() if local else None,
            self.crew,
        )

    @contextmanager
    def supervising(self, jobs: Jobs) -> Iterator[None]:
        with jobs.supervised() as stop, suppress(Interrupted):
            yield
        self.signal = stop.number or jobs.signalled()

    def _launcher(self, jobs: Jobs) -> Launcher:
        composed, grid = copy.deepcopy(self.composed), self._grid
        devices = {str(job.config["trainer"].get("device")).lower() for job in grid.jobs.values()}
        launchers.tune(composed, self.folder, len(grid.runnable), devices != {"cpu"})
        loader = Recomposing(self.app.loader.get_search_path(), jobs.token)
        return Plugins.instance().instantiate_launcher(
            config=composed,
            hydra_context=HydraContext(loader, self.context.callbacks),
            task_function=jobs,
        )
