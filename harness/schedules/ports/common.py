"""The base class of the ports, and the formulas that several of their originals share."""

from __future__ import annotations

import math
from dataclasses import dataclass

from harness.clock import Duration
from harness.schedules.base import Frame, Schedule


@dataclass(frozen=True, kw_only=True)
class Port(Schedule):
    """Another project's schedule, which warms up by that project's formula and not by ours."""

    def has_own_warmup(self) -> bool:
        return True


def steps_or_run_length(frame: Frame, key: str, duration: Duration | None) -> int:
    """Return the updates in `duration`, the value of the setting `key`; for None, in the run."""
    if duration is None:
        return frame.clock.total
    return frame.clock.steps(key, duration, at_least=1)


def progress(k: int, start: int, end: int) -> float:
    """Return how far update k is from `start` to `end`. It passes 1, as in several originals."""
    return (k - start) / max(1, end - start)


def cosine_wave(p: float, cycles: float) -> float:
    """Return a cosine between 1 and 0 that makes `cycles` full waves as p goes from 0 to 1."""
    return max(0.0, (1 + math.cos(2 * math.pi * cycles * p)) / 2)
