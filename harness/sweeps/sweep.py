"""`run_sweep` trains a list of jobs in one folder, and writes their report."""

from __future__ import annotations

import logging
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from harness.config.app import Job
from harness.errors import InputError
from harness.redaction import SecretCarrier
from harness.report.entries import read_entries
from harness.report.ranking import Ranking
from harness.report.write import write_report
from harness.run.trackers import complete_trackers
from harness.store.folder import RunFolder, locked, outlives_its_holder
from harness.store.schema import Launch, Result
from harness.store.sweep import SweepFolder
from harness.sweeps.changed_data import refuse_changed_data
from harness.sweeps.grid import Grid
from harness.sweeps.jobs import Assignment, Jobs
from harness.sweeps.local_models import refuse_changed_models
from harness.sweeps.origins import copy_origins, review_copies
from harness.sweeps.rank_queue import RankQueue
from harness.sweeps.rounds import Pauses, rounds
from harness.system.process import working_in
from harness.system.shell import short_path

log = logging.getLogger(__name__)


class Launcher(Protocol):
    """A launcher decides in which processes a sweep's jobs train."""

    is_local: bool
    """Whether they train in this process or its children, and so should stop when it does."""

    def launch(self, jobs: Jobs, grid: Grid, names: list[str]) -> None:
        """Call `jobs.run(name)` somewhere for each of the names, and wait for all those calls."""


class InProcessLauncher:
    """This launcher trains the jobs in this process, one after another."""

    is_local = True

    def launch(self, jobs: Jobs, grid: Grid, names: list[str]) -> None:
        """Train the named jobs in order."""
        for name in names:
            jobs.run(name)


@dataclass(frozen=True, kw_only=True)
class SweepContext:
    """What a caller may provide around a sweep."""

    launch: Launch = field(default_factory=lambda: Launch(cwd=str(Path.cwd())))
    """The record for sweep.json, from which `resume` starts. The jobs work in its `cwd`."""
    launcher: Launcher = field(default_factory=InProcessLauncher)
    sends_secrets: bool = False
    """Whether a pickled job takes the secrets along. It must then never be written to a file."""
    ranks: RankQueue | None = None
    """The way to the other ranks, which a sweep under torchrun or srun needs."""
    on_start: Callable[[], None] = lambda: None
    """This is called once the folder is locked, before any job."""
    show_outcome: Callable[[str], None] = log.info
    """This is called with a line on how each job ended, in the process that trained it."""
    on_report: Callable[[Ranking], None] = lambda ranking: None
    """This is called once the report is written, even if an exception is ending the sweep."""


@dataclass(frozen=True)
class SweepResult:
    """How a sweep ended."""

    folder: Path
    results: dict[str, Result]
    """The result of each job that was asked for, by the name of its folder."""
    ranking: Ranking | None
    """The report's ranking, which also has any other jobs in the folder. None if it is empty."""
    signal: int
    """The number of the signal that stopped the sweep, or 0."""


def run_sweep(
    jobs: Sequence[Job] | Grid, folder: str | Path, context: SweepContext | None = None
) -> SweepResult:
    """Train jobs in a sweep folder, write the report there, and return how each job ended.

    Each job gets a run folder inside `folder`, named after the overrides of its launch and a hash
    of its config. A `Grid` brings its own names. A job that the folder holds already continues, or
    is left alone if it is over. The `sweep` section of the configs decides whether common prefixes
    are computed once, and whether halving prunes jobs. The folder keeps a copy of the weights that
    `init_from` names, from which the jobs of this call and of later ones start.

    A job that fails has that in its result, and stops no other. A signal stops them all, each after
    saving. `InputError` is raised if the folder can't be used, or if no job can run.

    This needs no Hydra application, and by default the jobs train in this process. It logs, and
    prints nothing, though a job's own hooks may: `hooks.progress` does.
    """
    context = context or SweepContext()
    sweep = Sweep(SweepFolder(Path(folder).expanduser().absolute()), context)
    check_sweep_folder(sweep.folder)
    with working_in(context.launch.cwd):
        grid = jobs if isinstance(jobs, Grid) else Grid.of(jobs, sweep.folder)
        refuse_changed_data(sweep.folder, {name: grid.jobs[name].config for name in grid.runnable})
    with sweep.report_on_failure(grid), working_in(context.launch.cwd), sweep.hold_folder():
        sweep.train(grid)
    return sweep.finish(grid)


def check_sweep_folder(folder: SweepFolder) -> None:
    """Refuse a folder that holds something which a sweep would overwrite."""
    if RunFolder(folder.path).exists():
        raise InputError(folder.path, "holds a single run. Use another folder for a sweep")
    foreign_files = folder.foreign_files()
    if foreign_files:
        cause = "is not a sweep's, and would be overwritten. Use another folder"
        raise InputError(foreign_files[0], cause)


class Sweep:
    """One start of a sweep in a folder. Its methods are the steps of `run_sweep`, and of a search.

    A search has no grid, since it chooses its jobs as it goes.
    """

    def __init__(
        self, folder: SweepFolder, context: SweepContext, metric: str | None = None
    ) -> None:
        """The report ranks by `metric`, or else by what the jobs monitor."""
        self.folder = folder
        self.context = context
        self._metric = metric
        self.jobs = Jobs(
            folder,
            cwd=context.launch.cwd,
            sweep_id=secrets.token_hex(8),
            parent_pid=os.getpid() if context.launcher.is_local else None,
            ranks=context.ranks,
            show_outcome=context.show_outcome,
            secrets=SecretCarrier() if context.sends_secrets else None,
        )
        self._signal = 0

    @contextmanager
    def hold_folder(self) -> Iterator[None]:
        """Lock the folder, record this start in it, and provide the jobs' scratch folder."""
        with locked(self.folder.path):
            self.folder.record(self.context.launch)
            self.folder.scratch.mkdir(exist_ok=True)
            for stale_lock in filter(outlives_its_holder, self.folder.scratch.glob("*.lock")):
                stale_lock.unlink()
            review_copies(self.folder)
            self.context.on_start()
            yield
            # A stopped job may still need the shared prefixes in the scratch folder.
            if all(run.result().status != "stopped" for run in self.folder.runs()):
                shutil.rmtree(self.folder.scratch)

    @contextmanager
    def relay_signals(self) -> Iterator[None]:
        """Pass any stopping signal on to the jobs, and remember it for the sweep's result."""
        with self.jobs.signals.around_sweep() as stop:
            yield
        self._signal = stop.number or self.jobs.signals.marked_signal()

    def train(self, grid: Grid) -> None:
        """Make the jobs' folders, and launch those that aren't over, round by round."""
        copy_origins(grid, self.folder)
        unbegun = [name for name in grid.runnable if not self.folder.run(name).has_checkpoints()]
        refuse_changed_models(self.folder, [grid.jobs[name].config for name in unbegun])
        self._make_job_folders(grid)
        names = grid.runnable
        num_left = sum(not self.folder.run(name).result().over for name in names)
        where = short_path(self.folder.path)
        log.info("%d jobs, %d of them to run, in %s", len(names), num_left, where)
        launched = set()
        with self.relay_signals():
            for pauses in rounds(grid, self.folder):
                launched.update(self._train_round(grid, pauses))
                if self.jobs.signals.marked_signal():
                    break
            self._complete_trackers(grid, [name for name in names if name not in launched])

    @contextmanager
    def report_on_failure(self, grid: Grid | None = None) -> Iterator[None]:
        """Write the report if the body is interrupted or fails, unless its input is refused."""
        try:
            yield
        except InputError:
            raise
        except BaseException:
            self._report(grid)
            raise

    def finish(self, grid: Grid | None = None) -> SweepResult:
        """Write the report, and return the results of the grid's jobs, or else of all jobs."""
        ranking = self._report(grid)
        runs = [self.folder.run(name) for name in grid.jobs] if grid else self.folder.runs()
        results = {
            run.path.name: run.result() if run.exists() else Result(status="failed") for run in runs
        }
        return SweepResult(self.folder.path, results, ranking, self._signal)

    def _make_job_folders(self, grid: Grid) -> None:
        for name, job in grid.jobs.items():
            run = self.folder.run(name)
            if not run.exists():
                run.path.mkdir(exist_ok=True)
                run.create(job.config, job.launch)
            if name in grid.refusals and not run.result().over:
                run.write_failure(run.result(), str(grid.refusals[name]))
                log.warning("%s will not run: %s", name, grid.refusals[name])

    def _train_round(self, grid: Grid, pauses: Pauses) -> list[str]:
        """Launch those of a round's jobs that aren't over, and return their names."""
        pending = [name for name in pauses if not self.folder.run(name).result().over]
        for name in pending:
            config = grid.jobs[name].config
            # Jobs on several ranks share no prefixes.
            forks = [] if self.context.ranks else grid.forks.get(name, [])
            pause = pauses[name]
            if pause:
                self.jobs.assign(name, Assignment(config, forks, pause.step, pause.is_scored))
            else:
                self.jobs.assign(name, Assignment(config, forks))
        if pending:
            self.context.launcher.launch(self.jobs, grid, grid.launch_order(pending))
        return pending

    def _complete_trackers(self, grid: Grid, names: list[str]) -> None:
        """Send the trackers what they lack of these jobs, which an earlier start has trained."""
        for name in names:
            if self.jobs.signals.marked_signal():
                return
            run = self.folder.run(name)
            result = run.result()
            if result.status == "pruned":  # a tracker that was on all along saw it only stop
                result = replace(result, status="stopped")
            if result.step:
                complete_trackers(grid.jobs[name].plan(), run, result)

    def _report(self, grid: Grid | None) -> Ranking | None:
        """Write the report of every job in the folder, including those of an earlier grid."""
        if not self.folder.runs():
            return None
        entries = read_entries([self.folder.path])
        monitors = [entry.result.monitor for entry in entries if entry.result.monitor]
        monitor = (self._metric or monitors[0]) if monitors else None
        # The grid's `sweep` section may be newer than the one in the jobs' folders.
        ranking = Ranking(entries, monitor, sweep_settings=grid.sweep_settings if grid else None)
        write_report(ranking, self.folder.path)
        self.context.on_report(ranking)
        return ranking
