"""The `trainer` settings."""

from __future__ import annotations

from dataclasses import dataclass

from harness.clock import Clock, Duration, parse
from harness.errors import InputError, flag, number, one_of, whole
from harness.monitor import Monitor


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

    def __post_init__(self) -> None:
        parse("duration", self.duration)
        for key in ("stop_at", "eval_every", "checkpoint_every"):
            if getattr(self, key) is not None:
                parse(key, getattr(self, key))
        for key in ("checkpoint_minutes", "grad_clip"):
            if getattr(self, key) is not None:
                number(key, getattr(self, key), strict=True)
        for key in ("keep_checkpoints", "micro_batch_size", "threads"):
            if getattr(self, key) is not None or key == "keep_checkpoints":
                object.__setattr__(self, key, whole(key, getattr(self, key)))
        precision = one_of("precision", self.precision, ("fp32", "bf16", "fp16"))
        object.__setattr__(self, "precision", precision)
        flag("compile", self.compile)
        flag("log_grad_norm", self.log_grad_norm)
        if self.monitor is not None:
            Monitor.parse("monitor", self.monitor, otherwise="min")  # the task may state it

    def timetable(self, units: Clock) -> Timetable:
        """These lengths in updates, for data measured by `units`."""
        clock = units.lasting("duration", self.duration)

        def every(key: str) -> int | None:
            return None if getattr(self, key) is None else clock.period(key, getattr(self, key))

        stop_at = clock.total if self.stop_at is None else clock.steps("stop_at", self.stop_at, 1)
        if stop_at > clock.total:
            raise InputError("stop_at", f"{stop_at} is past the run's end, at {clock.total}")
        return Timetable(clock, stop_at, every("eval_every"), every("checkpoint_every"))


@dataclass(frozen=True)
class Timetable:
    """The trainer's lengths, in updates."""

    clock: Clock
    stop_at: int
    eval_every: int | None
    checkpoint_every: int | None
