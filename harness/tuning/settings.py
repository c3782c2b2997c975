"""What `tune` chooses among, and what it learns from a trial."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from harness.schedules import WSD, Linear, Schedule


@dataclass(frozen=True)
class Shape:
    """A schedule that `tune` may choose, both as a config's option and as a class."""

    option: str
    schedule_class: type[Schedule]
    cooldown: str | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        """The keys in which it differs from its option."""
        return {"cooldown_steps": self.cooldown} if self.cooldown else {}

    def __str__(self) -> str:
        if self.cooldown:
            return f"{self.option} with a {self.cooldown} cooldown"
        return f"{self.option} decay"


HALF_COOLDOWN = Shape("wsd", WSD, cooldown="50%")
SHORT_COOLDOWN = Shape("wsd", WSD, cooldown="20%")
LINEAR_DECAY = Shape("linear", Linear)

SHORT_WARMUP = "3%"
USUAL_WARMUP = "10%"
LONG_WARMUP = "25%"


@dataclass(frozen=True)
class Setting:
    """A peak rate, a warmup and a shape. Either of the last two is None if the user gave it."""

    peak: float
    warmup: str | None
    shape: Shape | None

    @property
    def chosen_parts(self) -> list[str]:
        """Which of `shape` and `warmup` are `tune`'s to choose."""
        parts = []
        if self.shape:
            parts.append("shape")
        if self.warmup:
            parts.append("warmup")
        return parts

    def __str__(self) -> str:
        parts = [f"peak {self.peak:g}"]
        if self.warmup:
            parts.append(f"{self.warmup} warmup")
        if self.shape:
            parts.append(str(self.shape))
        return ", ".join(parts)


class Trial(NamedTuple):
    """The whole run at some setting, shrunk to `updates`."""

    stage: str
    """`bracket`, `confirm`, `shape` or `warmup`."""
    setting: Setting
    updates: int


class Score(NamedTuple):
    """How a trial ended. Of two scores the lower is better. The default is a divergence."""

    objective: float = math.inf
    """The metric that decides, negated if it should be high."""
    validation_loss: float = math.inf
    training_loss: float = math.inf
    """The mean over the whole trial."""
    first_loss: float = 0.0
    """The training loss before any update."""

    @property
    def has_diverged(self) -> bool:
        """Whether the trial ended without a finite loss."""
        return math.isinf(self.validation_loss)


def rounded(peak: float) -> float:
    """Return a rate to three digits, which is how it is shown, stored and trained at."""
    return float(f"{peak:.3g}")
