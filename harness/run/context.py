"""What a caller provides around a run."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from harness.system.signals import StopRequest

if TYPE_CHECKING:
    from harness.run.lifecycle import Run


class Pause(NamedTuple):
    """A stop that, unlike `trainer.stop_at`, is no setting of the run's."""

    step: int
    is_scored: bool
    """Whether to evaluate there, into rounds.csv. No hook hears of it, and it is never the best."""


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """What the caller provides around a run. None of it changes the result."""

    stop: StopRequest = field(default_factory=StopRequest)
    job: AbstractContextManager[object] = field(default_factory=nullcontext)
    """Entered once the plan and the folder have passed their checks."""
    slot: int = 0
    """Which of the machine's devices to take."""
    scratch: Path | None = None
    """Where the jobs of a sweep share decoded data."""
    quiet: bool = False
    """Whether to leave out the progress bar."""
    fork_steps: Callable[[Run], Generator[int, None, None]] | None = None
    """Yields steps to train up to first, and may advance the run by other means in between."""
    pause: Pause | None = None
