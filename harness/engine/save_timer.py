"""Decide when the wall clock calls for a checkpoint."""

from __future__ import annotations

import math
import os
import time

_USUAL_SECONDS = 120
_TRAINING_PER_SAVE = 30
"""Training goes on for this many times as long as a save took, so that saves take about 3%."""


def seconds_between_saves(minutes: float | str | None, save_seconds: float) -> float:
    """Return the gap that `trainer.checkpoint_minutes` asks for, if a save takes that long."""
    if minutes is None:
        return math.inf
    if minutes == "auto":
        return max(_USUAL_SECONDS, _TRAINING_PER_SAVE * save_seconds)
    return 60 * float(minutes)


class SaveTimer:
    """Counts the time since the last save of any kind. Times are those of `time.perf_counter`."""

    def __init__(self, minutes: float | str | None) -> None:
        self._minutes = minutes
        self._job_ends_at = time.perf_counter() + _seconds_left_in_job()
        self._save_seconds = 0.0
        self.due_at = math.inf
        """When the next save is due."""

    def restart(self, now: float) -> None:
        """Count from `now`, at which the run has nothing unsaved."""
        self.due_at = now + seconds_between_saves(self._minutes, self._save_seconds)
        # A long gap must not reach past a job's time limit, whose signal may come too late.
        last_chance = self._job_ends_at - _USUAL_SECONDS - 2 * self._save_seconds
        if self._minutes == "auto" and now + _USUAL_SECONDS < last_chance:
            self.due_at = min(self.due_at, last_chance)

    def note_save(self, began: float, ended: float) -> None:
        """Take note of a save, and of how long it took."""
        self._save_seconds = ended - began
        self.restart(ended)


def _seconds_left_in_job() -> float:
    """Return the time until SLURM ends this job. It is infinite outside of SLURM."""
    end_time = os.environ.get("SLURM_JOB_END_TIME", "")
    if not end_time.isdecimal():
        return math.inf
    return int(end_time) - time.time()
