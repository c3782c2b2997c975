"""Write steps.csv and evals.csv."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from harness.engine.hook import BuiltIn
from harness.store.tables import EVALS, STEPS, Table, TableWriter

if TYPE_CHECKING:
    from harness.engine.loop import Engine


class CsvLog(BuiltIn):
    """Appends a row to steps.csv for each update, and one to evals.csv for each evaluation."""

    every_rank = False
    shareable = True

    def __init__(self) -> None:
        self._writers: dict[Table, TableWriter] = {}

    def on_fit_start(self, engine: Engine) -> None:
        for table in (STEPS, EVALS):
            self._writers[table] = TableWriter(table, engine.folder, engine.step)

    def on_log(self, engine: Engine, records: Sequence[Mapping[str, float]]) -> None:
        self._writers[STEPS].append(records)

    def on_eval_end(self, engine: Engine, metrics: Mapping[str, float]) -> None:
        row = {"step": engine.step, "epoch": engine.clock.epoch(engine.step), **metrics}
        self._writers[EVALS].append([row])

    def on_fit_end(self, engine: Engine) -> None:
        while self._writers:
            _, writer = self._writers.popitem()
            writer.close()

    def sync(self) -> None:
        """Get the rows to the disk. A checkpoint must not get there before those that led to it."""
        for writer in self._writers.values():
            writer.sync()
