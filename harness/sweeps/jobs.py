"""One job of a sweep is trained here, in whichever process a launcher has put it."""

from __future__ import annotations

import logging
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

import yaml

from harness.config.plan import Plan
from harness.errors import describe_error
from harness.redaction import SecretCarrier
from harness.report.rows import objective
from harness.run.context import Pause, RunContext
from harness.run.start import train
from harness.store.folder import FolderInUse, RunFolder, locked
from harness.store.schema import Config, Result
from harness.store.sweep import SweepFolder
from harness.sweeps.prefixes import through_forks
from harness.sweeps.rank_queue import QueuedJob, RankQueue
from harness.sweeps.stopping import SignalRelay
from harness.system.files import as_write_error
from harness.system.process import free_memory
from harness.system.signals import StopRequest

log = logging.getLogger(__name__)

# After a shorter job, collecting garbage would cost more than the memory is worth.
_SMALL_JOB_SECONDS = 1


@dataclass(frozen=True)
class Assignment:
    """What one job is to do in this round. It lies in a file, so no job is sent all the others'."""

    config: Config
    forks: Sequence[int] = ()
    """The updates at which the job parts from others that share its prefix."""
    pause: int | None = None
    """Where this round of halving ends."""
    is_scored: bool = False
    """Whether to evaluate at that pause."""


@dataclass(frozen=True)
class Jobs:
    """Trains a sweep's jobs by folder name. Launchers pickle it to other processes and machines."""

    sweep: SweepFolder
    cwd: str
    """The folder that the jobs work in."""
    sweep_id: str
    """A random name for this start of the sweep."""
    parent_pid: int | None
    """The launching process, if jobs run in it or in its children."""
    ranks: RankQueue | None
    """The way to the other ranks, which train each job too."""
    show_outcome: Callable[[str], None] = log.info
    """This is called with a line on how each job ended."""
    secrets: SecretCarrier | None = None
    """This brings the secrets to a worker that does not inherit this process's environment."""

    @property
    def signals(self) -> SignalRelay:
        """The relay that stops all of the sweep's jobs when one process gets a signal."""
        return SignalRelay(self.sweep.stop_marker, self.sweep_id, self.parent_pid)

    def assign(self, name: str, assignment: Assignment) -> None:
        """Write down what a job is to do when it is next run."""
        file = self._assignment_file(name)
        with as_write_error(file):
            text = yaml.dump(vars(assignment), Dumper=yaml.CSafeDumper, sort_keys=False)
            file.write_text(text, "utf-8")

    def run(self, name: str) -> Result:
        """Train one job, unless it is over. Its failure is written in its folder, never raised."""
        folder = self.sweep.run(name)
        result = folder.result()
        if result.over:
            return result
        start_time = time.monotonic()
        with self.signals.around_job() as stop:
            if stop.number:
                return result
            try:
                _mark_as_begun(folder, result)
                result = self._train(folder, stop)
            except FolderInUse as error:
                log.warning("%s", error)
                return result
            except Exception as error:
                if folder.exists():  # it may have failed before training
                    folder.write_failure(folder.result(), error)
                result = replace(folder.result(), status="failed", error=describe_error(error))
            self.show_outcome(f"{name}: {_describe_outcome(result)}")
        if time.monotonic() - start_time > _SMALL_JOB_SECONDS:
            free_memory()  # an engine refers to itself, so its model would outlive the job
        return result

    def _train(self, folder: RunFolder, stop: StopRequest) -> Result:
        launch = replace(folder.launch(), cwd=self.cwd)
        assignment = self._read_assignment(folder.path.name)
        plan = Plan(assignment.config, set_by_user=launch.chosen)
        with self._slot() as slot:
            context = self._run_context(assignment, stop, slot)
            if self.ranks:
                self.ranks.put(QueuedJob(assignment.config, folder.path, launch, context.pause))
            result, _ = train(plan, folder.path, launch, context)
        if result.signal and not stop.number:  # the signal came to another rank
            stop.handle(result.signal, None)
        return result

    def _assignment_file(self, name: str) -> Path:
        return self.sweep.scratch / f"{name}.yaml"

    def _read_assignment(self, name: str) -> Assignment:
        return Assignment(**yaml.load(self._assignment_file(name).read_bytes(), yaml.CSafeLoader))

    def _run_context(self, assignment: Assignment, stop: StopRequest, slot: int) -> RunContext:
        scratch = self.sweep.scratch
        forks = list(assignment.forks)
        pause = Pause(assignment.pause, assignment.is_scored) if assignment.pause else None
        if pause and forks and forks[-1] >= pause.step:
            # Jobs that have not parted by the pause share the state that they pause in.
            forks = [step for step in forks if step < pause.step]
            forks.append(pause.step)
        is_worker = self.parent_pid not in (None, os.getpid())
        return RunContext(
            stop=stop,
            slot=slot,
            scratch=scratch,
            quiet=is_worker,  # side by side, the workers' progress bars would collide
            fork_steps=partial(through_forks, steps=forks, scratch=scratch) if forks else None,
            pause=pause,
        )

    @contextmanager
    def _slot(self) -> Iterator[int]:
        """Hold the lowest number that no running job on this machine has. It decides the GPU."""
        from filelock import FileLock, Timeout

        for slot in count():
            lock = FileLock(self.sweep.scratch / f"{socket.gethostname()}-{slot}.lock", timeout=0)
            with suppress(Timeout):
                lock.acquire()
                break
        try:
            yield slot
        finally:
            lock.release()


def _mark_as_begun(folder: RunFolder, result: Result) -> None:
    """Write a result first, so that a job that kills its worker differs from one never begun."""
    with locked(folder.path):
        folder.write_result(replace(result, status="stopped", error=None, pruned=None, signal=0))


def _describe_outcome(result: Result) -> str:
    if result.status == "finished" and result.monitor is None:
        return "finished"
    if result.status == "finished":
        metric = (result.monitor or "").partition(":")[0]
        return f"{metric} {objective(result):.4f}"
    if result.error:
        return f"{result.status}: {result.error}"
    return f"stopped at step {result.step}"
