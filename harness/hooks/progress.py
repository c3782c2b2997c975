"""Show how the run is going."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

from harness.engine.hook import Hook
from harness.errors import check_float

if TYPE_CHECKING:
    import rich.progress

    from harness.engine.loop import Engine

_AVERAGED = 20


class Progress(Hook):
    """A bar in a terminal. Elsewhere, a plain line every `seconds` and at the end.

    Its loss is the mean over the last 20 updates.
    """

    every_rank = False
    shareable = True

    def __init__(self, seconds: float = 10) -> None:
        self.seconds = check_float("seconds", seconds)
        self._bar: rich.progress.Progress | None = None

    def on_fit_start(self, engine: Engine) -> None:
        self._first_step, self._latest = engine.step, ""
        self._losses: deque[float] = deque(maxlen=_AVERAGED)
        self._began = self._shown = time.monotonic()
        if sys.stdout.isatty():
            from rich.progress import BarColumn, Progress, TextColumn

            text = TextColumn("{task.description}", markup=False)
            self._bar = Progress(BarColumn(None), text, auto_refresh=False, transient=True)
            self._task = self._bar.add_task("", total=engine.clock.total, completed=engine.step)
            self._bar.start()

    def on_log(self, engine: Engine, records: Sequence[Mapping[str, float]]) -> None:
        self._losses.extend(record["loss"] for record in records if not record.get("skipped"))
        loss = sum(self._losses) / len(self._losses) if self._losses else records[-1]["loss"]
        self._latest = f"lr {records[-1].get('lr', 0):.2e}  loss {loss:.4f}"
        due = time.monotonic() - self._shown >= (0.1 if self._bar else self.seconds)
        if due and (self._bar or not engine.finished):
            self._show(engine)

    def on_fit_end(self, engine: Engine) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
        if engine.finished and self._latest:
            self._show(engine)

    def _show(self, engine: Engine) -> None:
        self._shown = time.monotonic()
        pace = (self._shown - self._began) / max(1, engine.step - self._first_step)
        left = timedelta(
            seconds=0 if engine.finished else round(pace * (engine.clock.total - engine.step))
        )
        name, metrics = engine.monitor.metric, engine.evaluations.metrics
        score = f"  {name} {metrics[name]:.4f}" if name in metrics else ""
        line = f"{engine.step}/{engine.clock.total}  {self._latest}{score}  {left} left"
        if self._bar:
            self._bar.update(self._task, completed=engine.step, description=line, refresh=True)
        else:
            print(f"step {line}", flush=True)
