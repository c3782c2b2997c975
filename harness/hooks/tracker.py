"""The base class of the hooks that log to an experiment tracker, such as MLflow or W&B."""

from __future__ import annotations

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from harness.engine.hook import Hook
from harness.errors import check_int, describe_error
from harness.redaction import URL_PASSWORD, WITHHELD
from harness.store.documents import read_json, write_json
from harness.store.samples import LoggedSample, logged_samples
from harness.store.schema import Config, Damaged, Result
from harness.store.settings import flatten
from harness.store.tables import EVALS, STEPS, Table, measurements
from harness.system.shell import harness_command, short_path

if TYPE_CHECKING:
    from harness.engine.loop import Engine

log = logging.getLogger(__name__)

Rows = Sequence[tuple[int, dict[str, float]]]
"""Rows to send to a tracker. Each is a step, and its values by name."""

Progress = dict[str, Any]
"""The id of a tracker's run, and the last step that it has of each log and of each sample."""

_ENDED_AS = "ended_as"
"""The key in a tracker's file for the result that the tracker has. It is null until it has one."""

_SEND_SECONDS = 5
_RETRY_SECONDS = 300
_ROWS_PER_BATCH = 2000
_MAX_CAUSE_LENGTH = 300


class TrackedRun(NamedTuple):
    """The run whose rows a tracker is sent."""

    folder: Path
    config: Config
    """Without its secrets."""
    step: int

    @property
    def sweep(self) -> Path | None:
        """The folder of the sweep that this run is a job of, if there is one."""
        parent = self.folder.parent
        return parent if (parent / "sweep.json").is_file() else None

    def flat_config(self) -> dict[str, Any]:
        """Return the run's settings by dotted key, without those that are null."""
        return {key: value for key, value in flatten(self.config) if value is not None}


class RunWasDeleted(Exception):
    """Someone has deleted the tracker's run, or what holds it, while rows were sent to it."""


class Tracker(Hook, ABC):
    """A hook that gives each run folder one run in a tracker, and sends each row to it once.

    A subclass defines `open`, `send` and `close`, each with a time limit. A failure in those gives
    a warning, and never ends the training.

    A file in the run folder, such as `wandb.json`, holds the id of the tracker's run and the last
    step that the tracker is known to have of each log. Whatever is missing is read from the CSV
    logs: after a resume or an outage, and the updates that a job took from another. It is all done
    in the training thread, between updates, since another thread could draw from the global random
    generators in the middle of one.
    """

    reports_only = True
    every_rank = False
    tracker_name: str
    """It names the tracker's file, and the tracker in warnings."""

    def __init__(self, every: int) -> None:
        self.every = check_int("every", every)
        # What has been sent. It is empty while no run is open in the tracker.
        self._progress: Progress = {}
        # The rows logged since the last send. It is None when the CSV logs must be read instead.
        self._buffered: dict[Table, list[Mapping[str, float]]] | None = None
        self._has_new_samples = False
        self._next_send_at = 0.0

    @abstractmethod
    def open(self, run: TrackedRun, saved: Progress) -> Progress:
        """Go on with the tracker's run that `saved` names, or start one. Return what it has."""

    @abstractmethod
    def send(self, rows: Rows) -> None:
        """Log the rows to the run that `open` opened."""

    @abstractmethod
    def close(self, result: Result, summary: dict[str, float]) -> None:
        """End the tracker's run. `summary` holds the best evaluation and the test metrics."""

    def send_config(self, run: TrackedRun) -> None:
        """Log the settings, once, to a run that `open` has started."""

    def send_sample(self, sample: LoggedSample) -> None:
        """Log an image or a text to the run that `open` opened, if the tracker can show one."""

    def record_progress(self, run: TrackedRun) -> None:
        """Record how far the sending has got. This suits a tracker that stores what it is sent
        before `send` returns."""
        write_json(self._file(run.folder), self._progress)

    def has_stored(self) -> bool:
        """Return whether the tracker has all that it was sent, now that `close` has succeeded."""
        return True

    def on_fit_start(self, engine: Engine) -> None:
        """Open the tracker's run, and send it the rows of the CSV logs that it lacks."""
        self._buffered = None
        self._send_if_due(engine)

    def on_log(self, engine: Engine, records: Sequence[Mapping[str, float]]) -> None:
        """Buffer the latest updates, and send the buffer if it is time to."""
        if self._buffered is not None:
            self._buffered[STEPS].extend(records)
        self._send_if_due(engine)

    def on_eval_end(self, engine: Engine, metrics: dict[str, float]) -> None:
        """Buffer an evaluation's metrics, and send the buffer if it is time to."""
        if self._buffered is not None:
            self._buffered[EVALS].append({"step": engine.step, **metrics})
        self._send_if_due(engine)

    def on_sample(self, engine: Engine, sample: LoggedSample) -> None:
        """Have the next send look for new samples in the run folder."""
        self._has_new_samples = True

    def on_result(self, engine: Engine, result: Result) -> None:
        """Send the remaining rows and a summary of the result, and end the tracker's run."""
        self.send_the_rest(TrackedRun(engine.folder, engine.config, engine.step), result)

    def send_the_rest(self, run: TrackedRun, result: Result) -> None:
        """Send whatever the tracker lacks of a run that has stopped, and end the tracker's run."""
        command = harness_command("resume", short_path(run.folder))
        with self._warn_on_failure(f"To send what it lacks, with this hook on: {command}"):
            try:
                self._catch_up_and_close(run, result)
            except RunWasDeleted:
                self._forget_open_run()
                self._catch_up_and_close(run, result)
        self._forget_open_run()
        self._next_send_at = 0.0

    @classmethod
    def lacks_rows(cls, folder: Path, result: Result) -> bool:
        """Return whether the run in `folder` has rows, or this result, that are yet to be sent."""
        saved = read_tracker_file(cls._file(folder))
        if not saved:
            return True
        return _ENDED_AS in saved and saved[_ENDED_AS] != _describe_end(result)

    @classmethod
    def _file(cls, folder: Path) -> Path:
        return folder / f"{cls.tracker_name}.json"

    def _catch_up_and_close(self, run: TrackedRun, result: Result) -> None:
        self._catch_up(run)
        self.close(result, _summarize(result))
        if self.has_stored():
            self._progress[_ENDED_AS] = _describe_end(result)
            write_json(self._file(run.folder), self._progress)

    def _send_if_due(self, engine: Engine) -> None:
        if time.monotonic() < self._next_send_at:
            return
        with self._warn_on_failure("Training goes on, and it is tried again later"):
            try:
                self._catch_up(TrackedRun(engine.folder, engine.config, engine.step))
            except RunWasDeleted:
                self._forget_open_run()  # the next send starts another
            self._next_send_at = time.monotonic() + _SEND_SECONDS

    def _forget_open_run(self) -> None:
        self._progress = {}
        self._buffered = None

    @contextmanager
    def _warn_on_failure(self, consequence: str) -> Iterator[None]:
        """Turn any error into a warning, and leave the tracker alone for a while."""
        try:
            yield
        except Exception as error:
            self._buffered = None
            self._next_send_at = time.monotonic() + _RETRY_SECONDS
            # The server's address may be from the environment, so its password is no known secret.
            cause = URL_PASSWORD.sub(rf"\1{WITHHELD}", describe_error(error))
            cause = cause[:_MAX_CAUSE_LENGTH]
            log.warning("%s failed (%s). %s", self.tracker_name, cause, consequence)

    def _catch_up(self, run: TrackedRun) -> None:
        """Send every row that the tracker lacks, opening its run first if need be."""
        if not self._progress:
            self._open_run(run)
        if self._progress.get("lacks_config"):
            self.send_config(run)
            del self._progress["lacks_config"]
            self.record_progress(run)
        for table in (STEPS, EVALS):
            unsent = self._unsent_rows(run, table)
            while batch := list(islice(unsent, _ROWS_PER_BATCH)):
                self.send(batch)
                last_step, _ = batch[-1]
                self._progress[table.name] = last_step
                self.record_progress(run)
        if self._has_new_samples or self._buffered is None:
            self._send_samples(run)
        self._buffered = {STEPS: [], EVALS: []}

    def _send_samples(self, run: TrackedRun) -> None:
        for sample in logged_samples(run.folder, run.step):
            last_sent = self._progress.setdefault("samples", {})
            if sample.step > last_sent.get(sample.name, -1):
                self.send_sample(sample)
                last_sent[sample.name] = sample.step
                self.record_progress(run)
        self._has_new_samples = False

    def _open_run(self, run: TrackedRun) -> None:
        file = self._file(run.folder)
        saved = read_tracker_file(file) | {_ENDED_AS: None}
        write_json(file, saved)  # first, since the server may be down from here to the run's end
        self._progress = self.open(run, saved) | {_ENDED_AS: None}
        if self._progress["id"] != saved.get("id"):
            self._progress["lacks_config"] = True
        write_json(file, self._progress)

    def _unsent_rows(self, run: TrackedRun, table: Table) -> Iterator[tuple[int, dict[str, float]]]:
        """Yield a log's rows after the last one sent. Of the updates, yield one in `every`."""
        rows: Iterable[Mapping[str, float]]
        rows = table.rows(run.folder) if self._buffered is None else self._buffered[table]
        last_sent = self._progress.get(table.name, -1)
        every = self.every if table is STEPS else 1
        for row in rows:
            if row["step"] > last_sent and row["step"] % every == 0:
                yield int(row["step"]), measurements(row)


def read_tracker_file(path: Path) -> dict[str, Any]:
    """Return what a file such as `mlflow.json` holds, or nothing if it is missing or damaged."""
    try:
        return read_json(path) or {}
    except Damaged:
        return {}


def _describe_end(result: Result) -> str:
    return f"{result.status} at step {result.step}"


def _summarize(result: Result) -> dict[str, float]:
    """Return the test metrics, with the best value of the monitored metric and its step."""
    test_metrics = result.test or {}
    summary = {name: value for name, value in test_metrics.items() if value is not None}
    if result.best:
        summary[f"best_{result.best['metric']}"] = result.best["value"]
        summary["best_step"] = result.best["step"]
    return summary
