"""What a caller provides around a run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from harness.engine.hook import Hook
from harness.system.signals import StopRequest


class Pause(NamedTuple):
    """A stop that, unlike `trainer.stop_at`, is no setting: a sweep's round ends in one."""

    step: int
    is_scored: bool
    """Whether to evaluate there, into rounds.csv. No hook hears of it, and it is never the best."""


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """The surroundings in which a run is trained. None of them changes its result."""

    stop: StopRequest = field(default_factory=StopRequest)
    job: AbstractContextManager[object] = field(default_factory=nullcontext)
    """It is entered once the plan and the folder have passed their checks."""
    slot: int = 0
    """Which of the machine's devices to take."""
    scratch: Path | None = None
    """Where the jobs of a sweep share decoded data."""
    quiet: bool = False
    """Whether to leave out the progress bar."""
    without_hooks: Collection[str] = ()
    """The names of reporting hooks to leave out."""
    fork_steps: Callable[[Any], Generator[int, None, None]] | None = None
    """For shared prefixes. It is given the `Run`, and yields steps to train up to first. In
    between, it may advance the run by loading a sibling's state."""
    pause: Pause | None = None
    observers: Mapping[str, Hook] = field(default_factory=dict)
    """Hooks that watch the run, after its own."""
