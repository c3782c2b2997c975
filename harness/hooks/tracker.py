"""The base class of the hooks that log to an experiment tracker, such as MLflow or W&B."""

from __future__ import annotations

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.engine.hook import Hook
from harness.errors import check_int, describe_error
from harness.store.documents import read_json, write_json
from harness.store.samples import LoggedSample, logged_samples
from harness.store.schema import Damaged, Result
from harness.store.settings import flatten
from harness.store.tables import EVALS, STEPS, Table, measurements

if TYPE_CHECKING:
    from harness.engine.loop import Engine

log = logging.getLogger(__name__)

Rows = Sequence[tuple[int, dict[str, float]]]
"""Rows to send to a tracker. Each is a step, and its values by name."""

_SEND_SECONDS = 5
_RETRY_SECONDS = 300
_ROWS_PER_BATCH = 2000
_MAX_CAUSE_LENGTH = 300


class Tracker(Hook, ABC):
    """A hook that gives each run folder one run in a tracker, and sends each row to it once.

    A subclass defines `open`, `send` and `close`. A failure in those gives a warning, and never
    ends the training.

    A file in the run folder, such as `wandb.json`, holds the id of the tracker's run and the last
    step sent from each log. Whatever is missing is read from the CSV logs: after a resume or an
    outage, and the updates that a job took from another. It is all done in the training thread,
    between updates, since another thread could draw from the global random generators in the
    middle of one.
    """

    reports_only = True
    every_rank = False

    def __init__(self, every: int) -> None:
        self.every = check_int("every", every)
        self._tracker_name = type(self).__name__.lower()
        # What the run folder's file holds. It is empty while no run is open in the tracker.
        self._progress: dict[str, Any] = {}
        # The rows logged since the last send. It is None when the CSV logs must be read instead.
        self._buffered: dict[Table, list[Mapping[str, float]]] | None = None
        self._has_new_samples = False
        self._next_send_at = 0.0

    @abstractmethod
    def open(self, engine: Engine, run_id: str | None, sweep: Path | None) -> str:
        """Start a run in the tracker, or go on with `run_id`, and return the run's id.

        `sweep` is the folder of the sweep that this run is a job of, if there is one.
        """

    @abstractmethod
    def send(self, rows: Rows) -> None:
        """Log the rows to the run that `open` opened."""

    @abstractmethod
    def close(self, result: Result, summary: dict[str, float]) -> None:
        """End the tracker's run. `summary` holds the best evaluation and the test metrics."""

    def send_sample(self, sample: LoggedSample) -> None:
        """Log an image or a text to the run that `open` opened, if the tracker can show one."""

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
        summary = _summarize(result)
        with self._warn_on_failure("The rows that it lacks are in the run folder"):
            self._catch_up(engine)
            self.close(result, summary)
        self._progress = {}
        self._next_send_at = 0.0

    def _send_if_due(self, engine: Engine) -> None:
        if time.monotonic() < self._next_send_at:
            return
        with self._warn_on_failure("Training goes on, and it is tried again later"):
            self._catch_up(engine)
            self._next_send_at = time.monotonic() + _SEND_SECONDS

    @contextmanager
    def _warn_on_failure(self, consequence: str) -> Iterator[None]:
        """Turn any error into a warning, and leave the tracker alone for a while."""
        try:
            yield
        except Exception as error:
            self._buffered = None
            self._next_send_at = time.monotonic() + _RETRY_SECONDS
            cause = describe_error(error)[:_MAX_CAUSE_LENGTH]
            log.warning("%s failed (%s). %s", self._tracker_name, cause, consequence)

    def _catch_up(self, engine: Engine) -> None:
        """Send every row that the tracker lacks, opening its run first if need be."""
        tracker_file = engine.folder / f"{self._tracker_name}.json"
        if not self._progress:
            self._open_run(engine, tracker_file)
        for table in (STEPS, EVALS):
            unsent = self._unsent_rows(engine, table)
            while batch := list(islice(unsent, _ROWS_PER_BATCH)):
                self.send(batch)
                last_step, _ = batch[-1]
                self._progress[table.name] = last_step
                write_json(tracker_file, self._progress)
        if self._has_new_samples or self._buffered is None:
            self._send_samples(engine, tracker_file)
        self._buffered = {STEPS: [], EVALS: []}

    def _send_samples(self, engine: Engine, tracker_file: Path) -> None:
        for sample in logged_samples(engine.folder, engine.step):
            last_sent = self._progress.setdefault("samples", {})
            if sample.step > last_sent.get(sample.name, -1):
                self.send_sample(sample)
                last_sent[sample.name] = sample.step
                write_json(tracker_file, self._progress)
        self._has_new_samples = False

    def _open_run(self, engine: Engine, tracker_file: Path) -> None:
        saved_progress = read_tracker_file(tracker_file)
        saved_id = saved_progress.get("id")
        parent = engine.folder.parent
        sweep = parent if (parent / "sweep.json").is_file() else None
        run_id = self.open(engine, saved_id, sweep)
        if run_id == saved_id:
            self._progress = saved_progress
        else:  # a new run in the tracker has none of the rows
            self._progress = {"id": run_id}
        write_json(tracker_file, self._progress)

    def _unsent_rows(self, engine: Engine, table: Table) -> Iterator[tuple[int, dict[str, float]]]:
        """Yield a log's rows after the last one sent. Of the updates, yield one in `every`."""
        rows: Iterable[Mapping[str, float]]
        rows = table.rows(engine.folder) if self._buffered is None else self._buffered[table]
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


def flat_config(engine: Engine) -> dict[str, Any]:
    """Return the run's settings by dotted key, without those that are null."""
    return {key: value for key, value in flatten(engine.config) if value is not None}


def _summarize(result: Result) -> dict[str, float]:
    """Return the test metrics, with the best value of the monitored metric and its step."""
    test_metrics = result.test or {}
    summary = {name: value for name, value in test_metrics.items() if value is not None}
    if result.best:
        summary[f"best_{result.best['metric']}"] = result.best["value"]
        summary["best_step"] = result.best["step"]
    return summary
