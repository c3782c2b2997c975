"""Copy a run's CSV logs and samples to TensorBoard."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from harness.engine.hook import BuiltIn
from harness.errors import check_int
from harness.store.events import EventFile, empty_events
from harness.store.samples import LoggedSample, logged_samples
from harness.store.tables import EVALS, STEPS, measurements

if TYPE_CHECKING:
    from harness.engine.loop import Engine


class TensorBoard(BuiltIn):
    """A hook that logs each evaluation, and one update in `every`, to the run's `tensorboard/`.

    A resumed run writes its history again from the CSV files, so that each step shows once
    whatever a kill left behind.

    >>> hooks = {"tensorboard": TensorBoard(every=10)}  # for harness.fit
    """

    every_rank = False
    shareable = True

    def __init__(self, every: int = 1) -> None:
        self.every = check_int("every", every)
        self._file: EventFile | None = None
        # When the run would have started, had it never paused. A row's `elapsed` counts from it.
        self._started_at = 0.0

    def on_fit_start(self, engine: Engine) -> None:
        """Replace any earlier event files with a new one, which holds the history so far."""
        folder = engine.folder / "tensorboard"
        empty_events(folder)
        self._file = EventFile(folder)
        self._started_at = time.time() - engine.cost.elapsed
        self._write(
            updates=STEPS.rows(engine.folder, engine.step),
            evaluations=EVALS.rows(engine.folder, engine.step),
        )
        for sample in logged_samples(engine.folder, engine.step):
            self.on_sample(engine, sample)

    def on_log(self, engine: Engine, records: Sequence[Mapping[str, float]]) -> None:
        """Log the latest updates."""
        self._write(updates=records)

    def on_eval_end(self, engine: Engine, metrics: Mapping[str, float]) -> None:
        """Log an evaluation's metrics."""
        self._write(evaluations=[{"step": engine.step, **metrics}])

    def on_sample(self, engine: Engine, sample: LoggedSample) -> None:
        """Log an image or a text. One that comes before the file is open is in its history."""
        if self._file is None:
            return
        if sample.is_image:
            self._file.image(sample.name, sample.path.read_bytes(), sample.step)
        else:
            self._file.text(sample.name, sample.text(), sample.step)
        self._file.flush()

    def on_fit_end(self, engine: Engine) -> None:
        """Close the event file."""
        if self._file is not None:
            file = self._file
            self._file = None
            file.close()

    def _write(
        self,
        updates: Iterable[Mapping[str, float]] = (),
        evaluations: Iterable[Mapping[str, float]] = (),
    ) -> None:
        """Write rows of the two logs, and flush them so that a live TensorBoard shows them."""
        assert self._file is not None, "on_fit_start opens the file"
        for row in updates:
            if row["step"] % self.every == 0:
                wall_time = self._started_at + row.get("elapsed", 0)
                self._file.scalars(measurements(row), int(row["step"]), wall_time)
        for row in evaluations:
            self._file.scalars(measurements(row), int(row["step"]), time.time())
        self._file.flush()
