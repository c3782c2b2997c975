"""What the experiment trackers share: one tracker run a folder, with each row sent once."""

from __future__ import annotations

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.engine.hook import Hook
from harness.errors import check_int, describe_error
from harness.store.documents import read_json, write_json
from harness.store.schema import Damaged, Result
from harness.store.settings import flatten
from harness.store.tables import EVALS, STEPS

if TYPE_CHECKING:
    from harness.engine.loop import Engine

log = logging.getLogger(__name__)

Rows = Sequence[tuple[int, dict[str, float]]]
"""Each is an update's number, and its values by name."""

_SEND_SECONDS, _RETRY_SECONDS, _ROWS_AT_ONCE = 5, 300, 2000


class Tracker(Hook, ABC):
    """The run folder remembers the tracker's run, and how far its rows have been sent.

    Whatever is missing is read from the CSV logs: after a resume or an outage, and the updates
    that a job took from another. It is all done in the training thread, between updates, since
    another thread could draw from the global random generators in the middle of one.
    """

    reports_only = True
    every_rank = False

    def __init__(self, every: int) -> None:
        self.every = check_int("every", every)
        self._title = type(self).__name__.lower()
        self._sent: dict[str, Any] = {}
        self._pending: dict[str, list[Mapping[str, float]]] | None = None
        """The rows since the last send, by table. None when the logs must be read."""
        self._due = 0.0

    @abstractmethod
    def open(self, engine: Engine, run_id: str | None, sweep: Path | None) -> str:
        """Start the tracker's run, or go on with `run_id`. Returns its id."""

    @abstractmethod
    def send(self, rows: Rows) -> None: ...

    @abstractmethod
    def close(self, result: Result, summary: dict[str, float]) -> None: ...

    def on_fit_start(self, engine: Engine) -> None:
        self._pending = None
        self._send_if_due(engine)

    def on_log(self, engine: Engine, records: Sequence[Mapping[str, float]]) -> None:
        if self._pending is not None:
            self._pending[STEPS.name] += records
        self._send_if_due(engine)

    def on_eval_end(self, engine: Engine, metrics: dict[str, float]) -> None:
        if self._pending is not None:
            self._pending[EVALS.name].append({"step": engine.step, **metrics})
        self._send_if_due(engine)

    def on_result(self, engine: Engine, result: Result) -> None:
        summary = {name: v for name, v in (result.test or {}).items() if v is not None}
        if best := result.best:
            summary |= {f"best_{best['metric']}": best["value"], "best_step": best["step"]}
        with self._surviving("The rows that it lacks are in the run folder"):
            self._catch_up(engine)
            self.close(result, summary)
        self._sent, self._due = {}, 0.0

    def _send_if_due(self, engine: Engine) -> None:
        if time.monotonic() >= self._due:
            with self._surviving("Training goes on, and it is tried again later"):
                self._catch_up(engine)
                self._due = time.monotonic() + _SEND_SECONDS

    @contextmanager
    def _surviving(self, outlook: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._pending, self._due = None, time.monotonic() + _RETRY_SECONDS
            log.warning("%s failed (%s). %s", self._title, describe_error(error)[:300], outlook)

    def _catch_up(self, engine: Engine) -> None:
        record, parent = engine.folder / f"{self._title}.json", engine.folder.parent
        if not self._sent:
            sent = remembered(record)
            sweep = parent if (parent / "sweep.json").is_file() else None
            run_id = self.open(engine, sent.get("id"), sweep)
            self._sent = sent if run_id == sent.get("id") else {"id": run_id}
            write_json(record, self._sent)
        for table in (STEPS, EVALS):
            rows = self._pending[table.name] if self._pending else table.rows(engine.folder)
            every = self.every if table is STEPS else 1
            unsent = _thinned(rows, self._sent.get(table.name, -1), every)
            while batch := list(islice(unsent, _ROWS_AT_ONCE)):
                self.send(batch)
                self._sent[table.name] = batch[-1][0]
                write_json(record, self._sent)
        self._pending = {STEPS.name: [], EVALS.name: []}


def remembered(record: Path) -> dict[str, Any]:
    with suppress(Damaged):
        return read_json(record) or {}
    return {}


def settings(engine: Engine) -> dict[str, Any]:
    return {key: value for key, value in flatten(engine.config) if value is not None}


def _thinned(
    rows: Iterable[Mapping[str, float]], after: int, every: int
) -> Iterator[tuple[int, dict[str, float]]]:
    for row in rows:
        if row["step"] > after and row["step"] % every == 0:
            values = {k: v for k, v in row.items() if k not in ("step", "epoch", "elapsed")}
            yield int(row["step"]), values
