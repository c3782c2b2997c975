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

_MOST_LOSSES_AVERAGED = 20
_BAR_REFRESH_SECONDS = 0.1


class Progress(Hook):
    """A hook that shows the step, the rate, the loss, the monitored metric and the time left.

    In a terminal it draws a bar. Elsewhere it prints a plain line every `seconds`, and one at the
    end. The loss is the mean over the last 20 updates, or over a tenth of the run if that is fewer.

    >>> hooks = {"progress": Progress(seconds=60)}  # for harness.fit
    """

    every_rank = False
    shareable = True

    def __init__(self, seconds: float = 10) -> None:
        self.seconds = check_float("seconds", seconds)
        self._bar: rich.progress.Progress | None = None
        self._recent_losses: deque[float] = deque()
        self._rate_and_loss = ""
        self._first_step = 0
        self._started_at = 0.0
        self._last_shown_at = 0.0

    def on_fit_start(self, engine: Engine) -> None:
        """Start timing from the present step, and start the bar if there is a terminal."""
        # A mean over much of a short run would lag far behind its loss.
        tenth_of_run = max(1, engine.clock.total // 10)
        self._recent_losses = deque(maxlen=min(_MOST_LOSSES_AVERAGED, tenth_of_run))
        self._rate_and_loss = ""
        self._first_step = engine.step
        self._started_at = time.monotonic()
        self._last_shown_at = self._started_at
        if sys.stdout.isatty():
            self._start_bar(engine)

    def on_log(self, engine: Engine, records: Sequence[Mapping[str, float]]) -> None:
        """Take in the latest updates, and show them if it is time to."""
        for record in records:
            if not record.get("skipped"):
                self._recent_losses.append(record["loss"])
        latest = records[-1]
        if self._recent_losses:
            loss = sum(self._recent_losses) / len(self._recent_losses)
        else:
            loss = latest["loss"]
        self._rate_and_loss = f"lr {latest.get('lr', 0):.2e}  loss {loss:.4f}"

        seconds_since_shown = time.monotonic() - self._last_shown_at
        if self._bar:
            is_due = seconds_since_shown >= _BAR_REFRESH_SECONDS
        else:
            # `on_fit_end` prints the last line.
            is_due = seconds_since_shown >= self.seconds and not engine.finished
        if is_due:
            self._show(engine)

    def on_fit_end(self, engine: Engine) -> None:
        """Remove the bar, and print a last line if the run has just finished."""
        if self._bar:
            self._bar.stop()
            self._bar = None
        is_trial = "trial" in engine.config  # `tune` has a line of its own for each
        if engine.finished and self._rate_and_loss and not is_trial:
            self._show(engine)

    def _start_bar(self, engine: Engine) -> None:
        from rich.progress import BarColumn, Progress, TextColumn

        text = TextColumn("{task.description}", markup=False)
        self._bar = Progress(BarColumn(None), text, auto_refresh=False, transient=True)
        self._bar.add_task("", total=engine.clock.total, completed=engine.step)
        self._bar.start()

    def _show(self, engine: Engine) -> None:
        self._last_shown_at = time.monotonic()
        parts = [f"{engine.step}/{engine.clock.total}", self._rate_and_loss]
        metric = engine.monitor.metric
        if metric in engine.evaluations.metrics:
            parts.append(f"{metric} {engine.evaluations.metrics[metric]:.4f}")
        parts.append(f"{self._time_left(engine)} left")
        line = "  ".join(parts)

        if self._bar:
            (task_id,) = self._bar.task_ids
            self._bar.update(task_id, completed=engine.step, description=line, refresh=True)
        else:
            print(f"step {line}", flush=True)

    def _time_left(self, engine: Engine) -> timedelta:
        """Estimate the time left from the speed of the updates that this process has run."""
        if engine.finished:
            return timedelta(0)
        updates_run = max(1, engine.step - self._first_step)
        seconds_per_update = (time.monotonic() - self._started_at) / updates_run
        return timedelta(seconds=round(seconds_per_update * (engine.clock.total - engine.step)))
