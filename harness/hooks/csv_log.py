"""Write steps.csv and evals.csv."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from harness.engine.hook import BuiltIn
from harness.store.tables import EVALS, STEPS, TableWriter

if TYPE_CHECKING:
    from harness.engine.loop import Engine


class CsvLog(BuiltIn):
    every_rank = False
    shareable = True

    def __init__(self) -> None:
        self._tables: list[TableWriter] = []

    def on_fit_start(self, engine: Engine) -> None:
        self._tables = [TableWriter(t, engine.folder, engine.step) for t in (STEPS, EVALS)]

    def on_log(self, engine: Engine, records: Sequence[Mapping[str, float]]) -> None:
        self._tables[0].append(records)

    def on_eval_end(self, engine: Engine, metrics: Mapping[str, float]) -> None:
        when = {"step": engine.step, "epoch": engine.clock.epoch(engine.step)}
        self._tables[1].append([{**when, **metrics}])

    def on_fit_end(self, engine: Engine) -> None:
        while self._tables:
            self._tables.pop().close()

    def state_dict(self) -> dict[str, Any]:
        # A checkpoint must not reach the disk before the rows that lead up to it.
        for table in self._tables:
            table.sync()
        return {}
