"""What several origins have in common."""

from __future__ import annotations

import math
from dataclasses import dataclass

from harness.clock import Duration
from harness.schedules.base import Frame, Schedule


@dataclass(frozen=True, kw_only=True)
class Port(Schedule):
    """A schedule that means by `warmup_steps` what its origin does."""

    def has_own_warmup(self) -> bool:
        return True


def horizon(frame: Frame, key: str, duration: Duration | None) -> int:
    """The length given under `key`, or else the run's."""
    return frame.clock.total if duration is None else frame.clock.steps(key, duration, at_least=1)


def progress(k: int, start: int, end: int) -> float:
    """Not clamped to 1, since several origins aren't."""
    return (k - start) / max(1, end - start)


def cosine_wave(p: float, cycles: float) -> float:
    return max(0.0, (1 + math.cos(2 * math.pi * cycles * p)) / 2)
