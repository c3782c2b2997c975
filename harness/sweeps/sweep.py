"""Hand a sweep's unfinished jobs to Hydra's launcher."""

from __future__ import annotations

import copy
import logging
import os
import secrets
import shutil
import threading
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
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
from harness.config.plan import Plan
from harness.config.recompose import Recomposing
from harness.errors import InputError, one_of
from harness.report.entries import read_entries
from harness.report.ranking import Ranking
from harness.report.write import import_ahead, write_report
from harness.run.checks import check_plan
from harness.run.reopen import refuse_changed_inputs
from harness.run.resume import continued
from harness.run.start import Pause
from harness.store.changes import digest
from harness.store.folder import RunFolder, locked
from harness.store.schema import NOT_RUN, Config, Result
from harness.store.sweep import SweepFolder
from harness.sweeps.grid import Grid
from harness.sweeps.jobs import Interrupted, Jobs, Order
from harness.sweeps.moved import Moved
from harness.sweeps.rounds import rounds
from harness.system.process import working_in
from harness.system.shell import short

log = logging.getLogger(__name__)


class Sweep:
    """One start of a sweep: it makes the jobs' folders, launches those not over, and reports."""

    def __init__(self, app: App, composed: DictConfig, path: Path, overrides: list[str]) -> None:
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
        if "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
            raise InputError("-m", "torchrun trains one run. For a sweep use hydra/launcher=joblib")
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
        self.launcher: str = hydra.launcher._target_.rpartition(".")[2]
        self.context = self.app.context(self.composed)

    @classmethod
    def reopened(cls, app: App, folder: SweepFolder, hydras: Sequence[str]) -> Sweep:
        """As it was last started. `hydras` override Hydra's own settings, such as the launcher."""
        launch = folder.launch()
        replaced = tuple(key_of(override).replace("/", ".") for override in hydras)
        kept = [o for o in launch.overrides if not key_of(o).replace("/", ".").startswith(replaced)]
        with working_in(launch.cwd):
            sweep = cls(app, app.compose([*kept, *hydras]), folder.path, launch.overrides)
        sweep.launch = launch
        return sweep

    @property
    def is_search(self) -> bool:
        return not self.composed.hydra.sweeper._target_.endswith(".BasicSweeper")

    def grid(self) -> Grid:
        """A job for each point, checked. It is refused whole only if no job can run."""
        points, grid = self.app.grid(self.composed), Grid()
        fixed, seen, known = set(points[0]).intersection(*points), set(), self.folder.names()
        jobs = list(self.app.jobs(self.composed, points))
        codes = [digest(job.config) for job in jobs]
        moved = Moved(self.folder.run(known[code]) for code in sorted(known.keys() - codes))
        for overrides, job, code in zip(points, jobs, codes, strict=True):
            swept = [o for o in overrides if o not in fixed]
            if code in seen:
                raise InputError(" ".join(swept), "is the same run as another job of the grid")
            seen.add(code)
            name = (
                known.get(code)
                or moved.claim(job.config)
                or self.folder.job_name(job.config, swept, known)
            )
            grid.jobs[name] = job
            try:
                check_plan(plan := grid.plan(name))
            except InputError as error:
                grid.refusals[name] = error
                continue
            if inputs := self.folder.run(name).result().inputs:
                refuse_changed_inputs(inputs, plan.files())
        if len(grid.refusals) == len(grid.jobs):
            raise next(iter(grid.refusals.values()))
        if job.config["sweep"].get("pilots") and "trainer.eval_every=null" in overrides:
            log.warning(
                "trainer.eval_every: pilots are run for their curves, so null is %s",
                PILOTS_EVALUATE,
            )
        if tune := job.config["sweep"].get("tune"):
            one_of("sweep.tune", tune, map(key_of, points[0]))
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
            config = continued(self.app, run, overrides)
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
            pending = sum(not self.folder.run(name).result().over for name in names)
            log.info(
                "%d jobs, %d of them to run, in %s", len(names), pending, short(self.folder.path)
            )
            with self.supervising(jobs):
                for pauses in rounds(grid, self.folder):
                    batches = self._ordered(jobs, pauses)
                    before = {name: self.folder.run(name).result() for name in pauses}
                    while batches and not jobs.signalled():
                        batch = batches.pop(0)
                        try:
                            self._launcher(jobs).launch(list(map(self._overrides, batch)), 0)
                        except BrokenExecutor:
                            batches[:0] = self._after_a_death(batch, before)
                    if jobs.signalled():
                        break

    def _ordered(self, jobs: Jobs, pauses: Mapping[str, Pause | None]) -> list[list[str]]:
        """Give each job that isn't over its order. Returns them, as one batch to launch."""
        grid = self._grid
        pending = [name for name in pauses if not self.folder.run(name).result().over]
        for name in pending:
            jobs.give(
                name, Order(grid.jobs[name].config, grid.forks.get(name, []), *pauses[name] or ())
            )
        return [_in_turns(pending, grid.families)] if pending else []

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

    def statuses(self) -> set[str]:
        """Jobs that an earlier, different grid left in the folder are reported but not judged."""
        runs = [self.folder.run(name) for name in self._grid.jobs] or self.folder.runs()
        return {run.result().status if run.exists() else "failed" for run in runs}

    def pilots(self) -> list[str]:
        """If these are a forecast's pilots, the arguments of one."""
        run = next((run for run in self.folder.runs() if run.result().status == "finished"), None)
        if not (run and run.config().get("sweep", {}).get("pilots")):
            return []
        config, total = run.config(), run.result().total_steps
        with working_in(self.launch.cwd):
            warmup = (plan := Plan(config)).schedule.warmup_updates(plan.frame)
        candidates = [
            "scheduler=cosine,linear,wsd",
            f"scheduler.warmup_steps={warmup}",
            f"trainer.duration={2 * total}",
        ]
        return [
            "forecast",
            short(self.folder.path),
            *candidates,
            "--plot",
            "forecast.png",
            "--optimize",
            "best.csv",
        ]

    def _report(self) -> None:
        if not self.folder.runs():
            return
        entries = read_entries([self.folder.path])
        monitor = next(filter(None, (entry.result.monitor for entry in entries)), None)
        # The grid's `sweep` section may be newer than the one in the jobs' folders.
        settings = next((job.config["sweep"] for job in self._grid.jobs.values()), None)
        write_report(Ranking(entries, monitor, configured=settings), self.folder.path)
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
            self.context.callbacks.on_multirun_start(
                config=self.composed, config_name=self.app.name
            )
            yield
            if all(run.result().status != "stopped" for run in self.folder.runs()):
                shutil.rmtree(self.folder.scratch)

    def jobs(self) -> Jobs:
        local = self.launcher in ("BasicLauncher", "JoblibLauncher")
        return Jobs(
            self.folder,
            self.launch.cwd,
            secrets.token_hex(8),
            os.getpid() if local else None,
        )

    @contextmanager
    def supervising(self, jobs: Jobs) -> Iterator[None]:
        with jobs.supervised() as stop, suppress(Interrupted):
            yield
        self.signal = stop.number or jobs.signalled()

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

    def _launcher(self, jobs: Jobs) -> Launcher:
        composed = copy.deepcopy(self.composed)
        if self.launcher == "JoblibLauncher":
            # It replaces a worker whose memory has grown, which does no harm.
            warnings.filterwarnings("ignore", "A worker stopped while some jobs")
            _share_out_cores(composed.hydra.launcher, len(self._grid.runnable))
            threading.Thread(target=import_ahead, daemon=True).start()  # while this process waits
        loader = Recomposing(self.app.loader.get_search_path(), jobs.token)
        return Plugins.instance().instantiate_launcher(
            config=composed,
            hydra_context=HydraContext(loader, self.context.callbacks),
            task_function=jobs,
        )

    def _overrides(self, name: str) -> list[str]:
        return [*self.folder.run(name).launch().overrides, f"hydra.sweep.subdir={quoted(name)}"]


def _in_turns(names: list[str], families: Mapping[str, str]) -> list[str]:
    """Siblings wait for each other at forks, so each family's first job goes before any second."""
    seen: Counter[str] = Counter()
    turns = {}
    for name in names:
        turns[name] = seen[families[name]]
        seen[families[name]] += 1
    return sorted(names, key=turns.__getitem__)


def _share_out_cores(launcher: DictConfig, jobs: int) -> None:
    """joblib gives each worker an equal share of the threads, so start no worker without a job."""
    from joblib import cpu_count

    with read_write(launcher):
        if launcher.batch_size == "auto":  # it would queue several jobs behind one worker
            launcher.batch_size = "1"
        if launcher.n_jobs == -1:  # at 1, joblib would run jobs in this process
            launcher.n_jobs = max(2, min(cpu_count(), jobs))
