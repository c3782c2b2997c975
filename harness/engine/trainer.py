"""The `trainer` settings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from harness.clock import Clock, Duration, parse
from harness.errors import InputError, check_bool, check_choice, check_float, check_int
from harness.monitor import Monitor

MAX_THREADS = 4096


@dataclass(frozen=True, kw_only=True)
class Trainer:
    """How long to train, on what, and how often to evaluate and save."""

    duration: Duration
    stop_at: Duration | None = None
    monitor: str | None = None
    eval_every: Duration | None = "1ep"
    checkpoint_every: Duration | None = None
    checkpoint_minutes: float | None = 2
    keep_checkpoints: int = 2
    micro_batch_size: int | None = None
    grad_clip: float | None = None
    log_grad_norm: bool = False
    device: str = "auto"
    precision: str = "fp32"
    compile: bool = False
    threads: int | None = None
    tf32: bool | None = None
    deterministic: bool | None = None
    shard: bool | None = None
    keep_at: Sequence[Duration] | None = None

    def __post_init__(self) -> None:
        parse("duration", self.duration)
        for key in ("stop_at", "eval_every", "checkpoint_every"):
            if getattr(self, key) is not None:
                parse(key, getattr(self, key))
        for point in self._kept:
            parse("keep_at", point)
        for key in ("checkpoint_minutes", "grad_clip"):
            if getattr(self, key) is not None:
                check_float(key, getattr(self, key), strict=True)
        for key in ("keep_checkpoints", "micro_batch_size", "threads"):
            if getattr(self, key) is not None or key == "keep_checkpoints":
                object.__setattr__(self, key, check_int(key, getattr(self, key)))
        check_int("threads", self.threads or 1, 1, MAX_THREADS)
        precision = check_choice("precision", self.precision, ("fp32", "bf16", "fp16"))
        object.__setattr__(self, "precision", precision)
        check_bool("compile", self.compile)
        check_bool("log_grad_norm", self.log_grad_norm)
        for key in ("tf32", "deterministic", "shard"):
            if getattr(self, key) is not None:
                check_bool(key, getattr(self, key))
        if self.monitor is not None:
            Monitor.parse("monitor", self.monitor, otherwise="min")  # the task may state it

    def intervals(self, units: Clock) -> Intervals:
        """These lengths in updates, for data measured by `units`."""
        clock = units.with_duration("duration", self.duration)

        def point(key: str, duration: Duration) -> int:
            if (step := clock.steps(key, duration, 1)) > clock.total:
                raise InputError(key, f"{step} is past the run's end, at {clock.total}")
            return step

        every, keep_at = self.eval_every, frozenset(point("keep_at", own) for own in self._kept)
        periodic = clock.every("checkpoint_every", self.checkpoint_every)
        return Intervals(
            clock=clock,
            stop_at=clock.total if self.stop_at is None else point("stop_at", self.stop_at),
            evaluates=clock.every("eval_every", every),
            saves=lambda step: periodic(step) or step in keep_at,
            eval_every=None if every is None else clock.first_period("eval_every", every),
            keep_at=keep_at,
        )

    @property
    def _kept(self) -> Sequence[Duration]:
        given: Any = () if self.keep_at is None else self.keep_at
        return given if isinstance(given, list | tuple) else [given]


@dataclass(frozen=True, kw_only=True)
class Intervals:
    """The trainer's lengths, in updates."""

    clock: Clock
    stop_at: int
    evaluates: Callable[[int], bool]
    saves: Callable[[int], bool]
    """Whether a checkpoint is scheduled after that many updates."""
    eval_every: int | None
    """Up to the first evaluation. The later ones may lie otherwise, if the pace changes."""
    keep_at: frozenset[int]
