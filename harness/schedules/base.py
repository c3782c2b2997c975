"""What every schedule shares: warmup, interval, offset, and binding to a run."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from harness.clock import Clock, Duration, epochs_from_argument
from harness.errors import InputError, check_choice, check_float, prefix_keys, suggest

MAX_NESTING = 20
AUTO_WARMUP_CAP = "20%"

Rule = Callable[[int], float]


@dataclass(frozen=True)
class Frame:
    """The run that a schedule is being fitted to."""

    clock: Clock
    peak: float = 1.0
    """`optimizer.lr`, or the optimizer's value of whichever field is scheduled."""
    warmup: int = 0
    offset: int = 0
    width: int | None = None
    """The model's width, where it has one."""
    optimizer: Mapping[str, float] = field(default_factory=dict)
    """The optimizer's numeric fields, with `betas` as `beta1` and `beta2`."""
    is_rate: bool = True
    depth: int = 0


@dataclass(frozen=True)
class Curve:
    """A schedule fitted to a run: call it with k for the value of update k."""

    at: Rule
    peak: float | None = None
    """The value that the schedule aims for, where it has one."""
    warmup: int = 0
    end: int | None = None
    """The update at which a decay reaches its floor."""
    marks: tuple[tuple[int, str], ...] = ()
    """Phase boundaries, for previews."""
    fields: Mapping[str, Rule] = field(default_factory=dict)
    """Other optimizer fields that this schedule sets, such as one-cycle's momentum."""
    groups: Mapping[str, Rule] = field(default_factory=dict)
    """The rates of parameter groups that follow a schedule of their own."""
    absolute: bool = False
    """Whether it states its own rates, so that `optimizer.lr` plays no part."""
    notes: tuple[str, ...] = ()

    def __call__(self, step: int) -> float:
        return self.at(step)

    def retimed(self, tick: Callable[[int], int], step: Callable[[int], int]) -> Curve:
        """This curve on another clock: `tick` maps an update to this one's, `step` maps back."""

        def moved(rule: Rule) -> Rule:
            return lambda k: rule(tick(k))

        return replace(
            self,
            at=moved(self.at),
            fields={name: moved(rule) for name, rule in self.fields.items()},
            warmup=max(0, step(self.warmup)),
            end=None if self.end is None else step(self.end),
            marks=tuple((step(k), label) for k, label in self.marks),
        )


@dataclass(frozen=True, kw_only=True)
class Schedule(ABC):
    """A frozen description of a curve. A new schedule is a subclass with one method, `define`."""

    warmup_steps: Duration = 0
    interval: str = "step"
    offset: Duration = 0
    fields: Mapping[str, Schedule] | None = None
    """Schedules for other optimizer fields; the optimizer's value of each is its peak."""
    groups: Mapping[str, Schedule] | None = None
    """Schedules that replace this one for the parameter groups named."""

    @abstractmethod
    def define(self, frame: Frame) -> Curve:
        """The curve in `frame`. It is multiplied by the ramp (k+1)/W unless `has_own_warmup`."""

    def has_own_warmup(self) -> bool:
        return False

    def is_fixed(self) -> bool:
        """Whether the curve is the whole story, with no metric to react to."""
        return True

    def warmup_length(self, clock: Clock) -> int:
        return clock.steps("warmup_steps", self.warmup_steps)

    def bind(
        self, duration: Duration, *, peak: float = 1.0, steps_per_epoch: int | None = None
    ) -> Curve:
        """The function from update to value, in a run of the given length."""
        with epochs_from_argument(steps_per_epoch) as units:
            return self.curve(
                Frame(units.with_duration("duration", duration), check_float("peak", peak))
            )

    def curve(self, frame: Frame) -> Curve:
        """Fit the schedule to `frame`, refusing by key whatever doesn't fit."""
        if frame.depth > MAX_NESTING:
            raise InputError("", f"schedules nest at most {MAX_NESTING} deep")
        run, by_epoch = frame.clock, self._counts_epochs()
        clock = run.in_epochs("interval") if by_epoch else run
        if str(self.warmup_steps).lower() == "auto":
            curve = replace(self, warmup_steps=self._warmup_ticks(frame)).curve(frame)
            return replace(curve, notes=(*curve.notes, *_automatic_warmup(frame)[1]))
        warmup, offset = self.warmup_length(clock), clock.steps("offset", self.offset)
        beyond = offset + math.ceil(frame.offset / (run.epoch_length("") if by_epoch else 1))
        curve = self.define(
            replace(frame, clock=clock, warmup=warmup, offset=beyond, depth=frame.depth + 1)
        )
        if warmup and not self.has_own_warmup():
            curve = replace(curve, at=_ramped(curve.at, warmup))
        curve = replace(curve, warmup=max(curve.warmup, warmup))
        if by_epoch:
            curve = curve.retimed(
                lambda k: run.epoch(k) + offset, lambda t: run.epoch_start("interval", t - offset)
            )
        elif offset:
            curve = curve.retimed(lambda k: k + offset, lambda t: t - offset)
        return self._with_companions(curve, frame)

    def warmup_updates(self, frame: Frame) -> int:
        """`warmup_steps`, in updates."""
        ticks = self._warmup_ticks(frame)
        return frame.clock.epoch_start("interval", ticks) if self._counts_epochs() else ticks

    def _warmup_ticks(self, frame: Frame) -> int:
        """In updates or, with `interval=epoch`, in epochs."""
        run, by_epoch = frame.clock, self._counts_epochs()
        if str(self.warmup_steps).lower() != "auto":
            return self.warmup_length(run.in_epochs("interval") if by_epoch else run)
        updates = _automatic_warmup(frame)[0]
        return run.epochs_begun("interval", updates) if by_epoch else updates

    def _counts_epochs(self) -> bool:
        return check_choice("interval", self.interval, ("step", "epoch")) == "epoch"

    def _with_companions(self, curve: Curve, frame: Frame) -> Curve:
        """Add the curves of `fields` and `groups`."""
        fields, groups, absolute = dict(curve.fields), {}, curve.absolute
        for name, schedule in _named("fields", self.fields, frame):
            key = f"fields.{name}"
            if name in fields or name == "lr":
                raise InputError(key, "is already set by the main schedule")
            if name not in frame.optimizer:
                hint = suggest(name, set(frame.optimizer) - {"lr"})
                raise InputError(key, f"is not among the optimizer's numeric settings. {hint}")
            own = member(key, schedule, replace(frame, peak=frame.optimizer[name], is_rate=False))
            if not (own.absolute or frame.optimizer[name]):
                raise InputError(key, f"scales the optimizer's {name}, which is 0")
            fields[name] = own.at
        for name, schedule in _named("groups", self.groups, frame):
            own = member(f"groups.{name}", schedule, frame)
            if own.fields:
                raise InputError(f"groups.{name}", "may set only the rate, and this sets momentum")
            groups[name], absolute = own.at, absolute and own.absolute
        return replace(curve, fields=fields, groups=groups, absolute=absolute)


def _automatic_warmup(frame: Frame) -> tuple[int, tuple[str, ...]]:
    """Ma and Yarats' untuned warmup for Adam, 2 / (1 - beta2), and a note if it had to be cut."""
    if "beta2" not in frame.optimizer:
        raise InputError("warmup_steps", "auto needs an optimizer with `betas`, such as adamw")
    wanted = round(2 / max(1 - frame.optimizer["beta2"], 1e-12))
    cap = frame.clock.steps("warmup_steps", AUTO_WARMUP_CAP)
    note = f"warmup_steps=auto is cut from {wanted} updates to {cap}, {AUTO_WARMUP_CAP} of the run"
    return (wanted, ()) if wanted <= cap else (cap, (note,))


def _ramped(rule: Rule, warmup: int) -> Rule:
    # (k+1)/W, not k/W: no update is wasted at rate zero.
    return lambda k: rule(k) * ((k + 1) / warmup) if k < warmup else rule(k)


def _named(key: str, schedules: object, frame: Frame) -> Iterable[tuple[str, object]]:
    if not schedules:
        return ()
    if frame.depth:
        raise InputError(key, "belongs on the outermost schedule")
    if not isinstance(schedules, Mapping):
        raise InputError(key, f"must map names to schedules, not be {schedules!r}")
    return schedules.items()


def member(key: str, schedule: object, frame: Frame) -> Curve:
    """The curve of a schedule inside another."""
    if not isinstance(schedule, Schedule):
        example = "{_target_: harness.schedules.Cosine}"
        raise InputError(key, f"must be a schedule, such as {example}, not {schedule!r}")
    if not schedule.is_fixed():
        raise InputError(key, "plateau must be outermost: put the rest under its `schedule`")
    with prefix_keys(key):
        return schedule.curve(replace(frame, depth=max(1, frame.depth)))
