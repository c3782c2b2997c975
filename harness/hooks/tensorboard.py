"""TensorBoard scalars: a copy of the CSV logs."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from harness.engine.hook import BuiltIn
from harness.errors import check_int
from harness.store.events import EventFile, empty_events
from harness.store.tables import EVALS, STEPS

if TYPE_CHECKING:
    from harness.engine.loop import Engine

_NOT_SCALARS = ("step", "epoch", "elapsed")


class TensorBoard(BuiltIn):
    """Logs each evaluation, and one update in `every`.

    A resumed run writes its history again from the CSV files, so that each step shows once
    whatever a kill left behind.
    """

    every_rank = False
    shareable = True

    def __init__(self, every: int = 1) -> None:
        self.every = check_int("every", every)

    def on_fit_start(self, engine: Engine) -> None:
        folder = engine.folder / "tensorboard"
        empty_events(folder)
        self._file = EventFile(folder)
        self._began = time.time() - engine.cost.elapsed
        self._updates(STEPS.rows(engine.folder, engine.step))
        for row in EVALS.rows(engine.folder, engine.step):
            self._write(row, time.time())
        self._file.flush()

    def on_log(self, engine: Engine, records: Sequence[Mapping[str, float]]) -> None:
        self._updates(records)
        self._file.flush()

    def on_eval_end(self, engine: Engine, metrics: Mapping[str, float]) -> None:
        self._write({"step": engine.step, **metrics}, time.time())
        self._file.flush()

    def on_fit_end(self, engine: Engine) -> None:
        self._file.close()

    def _updates(self, records: Iterable[Mapping[str, float]]) -> None:
        for record in records:
            if record["step"] % self.every == 0:
                self._write(record, self._began + record.get("elapsed", 0))

    def _write(self, row: Mapping[str, float], when: float) -> None:
        scalars = {name: value for name, value in row.items() if name not in _NOT_SCALARS}
        self._file.scalars(scalars, int(row["step"]), when)
