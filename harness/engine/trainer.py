"""The `trainer` settings, and the updates at which they make things happen."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from harness.clock import Clock, Duration, parse, seconds_in
from harness.errors import (
    FullKeyError,
    InputError,
    check_bool,
    check_choice,
    check_float,
    check_int,
)
from harness.monitor import Monitor

MAX_THREADS = 4096


@dataclass(frozen=True, kw_only=True)
class Trainer:
    """The settings that say how long to train, on what device, and when to evaluate and save.

    They are a config's `trainer` keys. A length is a number of updates, or has a unit, as in
    `Trainer(duration="10ep", eval_every="10%")`. `duration` may also be a time, such as `"2h"`
    or `"90min"`. The run then measures `seconds_per_update`, unless that is given.
    `checkpoint_minutes="auto"` saves every two minutes, or less often where saves are slow.

    >>> trainer = harness.Trainer(duration="10ep", micro_batch_size=16, grad_clip=1.0)
    """

    duration: Duration
    stop_at: Duration | None = None
    monitor: str | None = None
    eval_every: Duration | None = "1ep"
    checkpoint_every: Duration | None = None
    checkpoint_minutes: float | str | None = "auto"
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
    seconds_per_update: float | None = None

    def __post_init__(self) -> None:
        self._check_durations()
        self._check_numbers()
        precision = check_choice("precision", self.precision, ("fp32", "bf16", "fp16"))
        object.__setattr__(self, "precision", precision)
        self._check_switches()
        if self.monitor is not None:
            # Its direction may be left out here, since the task may state it.
            Monitor.parse("monitor", self.monitor, otherwise="min")

    @property
    def needs_pace(self) -> bool:
        """Whether the duration is a time, and it is not yet known how many updates that is."""
        return self.seconds_per_update is None and seconds_in(self.duration) is not None

    @property
    def length(self) -> Duration:
        """The duration in a unit that a clock can convert: a time is given as its updates."""
        seconds = seconds_in(self.duration)
        if seconds is None:
            return self.duration
        if self.seconds_per_update is None:
            raise FullKeyError(
                "trainer.duration",
                f"only a run from its start measures how many updates {self.duration} is. "
                "Count in updates, or give trainer.seconds_per_update",
            )
        return max(1, round(seconds / self.seconds_per_update))

    def intervals(self, units: Clock) -> Intervals:
        """Convert the lengths to updates, for data whose size `units` knows."""
        clock = units.with_duration("duration", self.length)
        keep_at = frozenset(_step_in_run(clock, "keep_at", point) for point in self._keep_points())
        is_periodic_save = clock.every("checkpoint_every", self.checkpoint_every)
        stop_at = clock.total
        if self.stop_at is not None:
            stop_at = _step_in_run(clock, "stop_at", self.stop_at)
        eval_every = None
        if self.eval_every is not None:
            eval_every = clock.first_period("eval_every", self.eval_every)
        return Intervals(
            clock=clock,
            stop_at=stop_at,
            evaluates=clock.every("eval_every", self.eval_every),
            saves=lambda step: is_periodic_save(step) or step in keep_at,
            eval_every=eval_every,
            keep_at=keep_at,
        )

    def _keep_points(self) -> Sequence[Duration]:
        """Return `keep_at` as a list, since it may be given as a single point."""
        points: Any = self.keep_at
        if points is None:
            return []
        return points if isinstance(points, list | tuple) else [points]

    def _check_durations(self) -> None:
        if seconds_in(self.duration) is None:
            parse("duration", self.duration)
        elif not seconds_in(self.duration):
            raise InputError("duration", "must be above 0")
        optional = {
            "stop_at": self.stop_at,
            "eval_every": self.eval_every,
            "checkpoint_every": self.checkpoint_every,
        }
        for key, duration in optional.items():
            if duration is not None:
                parse(key, duration)
        for point in self._keep_points():
            parse("keep_at", point)

    def _check_numbers(self) -> None:
        """Check the numbers, and turn a count that was written as 2.0 or 1e3 into an int."""
        if isinstance(self.checkpoint_minutes, str) and self.checkpoint_minutes != "auto":
            cause = f"must be a number, auto or null, not the text {self.checkpoint_minutes!r}"
            raise InputError("checkpoint_minutes", cause)
        if self.checkpoint_minutes not in (None, "auto"):
            check_float("checkpoint_minutes", self.checkpoint_minutes, strict=True)
        if self.seconds_per_update is not None:
            check_float("seconds_per_update", self.seconds_per_update, low=1e-9)
        if self.grad_clip is not None:
            check_float("grad_clip", self.grad_clip, strict=True)
        keep_checkpoints = check_int("keep_checkpoints", self.keep_checkpoints)
        object.__setattr__(self, "keep_checkpoints", keep_checkpoints)
        if self.micro_batch_size is not None:
            micro_batch_size = check_int("micro_batch_size", self.micro_batch_size)
            object.__setattr__(self, "micro_batch_size", micro_batch_size)
        if self.threads is not None:
            threads = check_int("threads", self.threads, 1, MAX_THREADS)
            object.__setattr__(self, "threads", threads)

    def _check_switches(self) -> None:
        check_bool("compile", self.compile)
        check_bool("log_grad_norm", self.log_grad_norm)
        optional = {"tf32": self.tf32, "deterministic": self.deterministic, "shard": self.shard}
        for key, switch in optional.items():
            if switch is not None:
                check_bool(key, switch)


@dataclass(frozen=True, kw_only=True)
class Intervals:
    """The trainer's lengths and periods, counted in completed updates."""

    clock: Clock
    stop_at: int
    """Where this invocation stops: at `trainer.stop_at`, or else at the run's end."""
    evaluates: Callable[[int], bool]
    """Returns whether an evaluation is due after that many updates."""
    saves: Callable[[int], bool]
    """Returns whether a checkpoint is due after that many updates."""
    eval_every: int | None
    """The updates up to the first evaluation. Later gaps may differ, if the batch size changes."""
    keep_at: frozenset[int]
    """The checkpoints that are never pruned."""


def _step_in_run(clock: Clock, key: str, point: Duration) -> int:
    step = clock.steps(key, point, 1)
    if step > clock.total:
        raise InputError(key, f"{step} is past the run's end, at {clock.total}")
    return step
