"""What every schedule shares: warmup, interval, offset, and being fitted to a run."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from harness.clock import Clock, Duration, epochs_from_argument
from harness.errors import InputError, check_choice, check_float, prefix_keys, suggest

MAX_NESTING = 20
AUTO_WARMUP_CAP = "20%"
MARKED_REPEATS = 8
"""How many times a preview marks an event that repeats without end, such as a restart."""

Rule = Callable[[int], float]
"""A function from k, the number of an update counted from 0, to that update's value."""


@dataclass(frozen=True)
class Frame:
    """The run that a schedule is being fitted to, as `Schedule.define` receives it.

    Most schedules need only `peak` (the optimizer's rate), `warmup` (in updates) and `clock`.
    `clock.total` is the run's length in updates, and `clock.steps(key, duration)` converts a
    duration such as `"2ep"` to updates.
    """

    clock: Clock
    peak: float = 1.0
    """`optimizer.lr`, or the optimizer's value of whichever field is scheduled."""
    warmup: int = 0
    """The warmup's length. With `interval=epoch` it counts epochs, as `clock` and `offset` do."""
    offset: int = 0
    """How far the curve will be shifted, so that it is read up to `clock.total + offset`."""
    width: int | None = None
    """The model's width, where it has one."""
    optimizer: Mapping[str, float] = field(default_factory=dict)
    """The optimizer's numeric fields, with `betas` as `beta1` and `beta2`."""
    is_rate: bool = True
    """False if the schedule drives another field, such as the weight decay."""
    depth: int = 0
    """How deep the schedule is nested in others."""
    guesses_steps: bool = False
    """Whether a rates file's steps go by names alone, and `50.000` is always fifty thousand."""


@dataclass(frozen=True)
class Curve:
    """A schedule fitted to a run. `curve(k)` is the value of update k, counted from 0.

    A schedule of your own returns `Curve(rule)`, where `rule` is that function. The other fields
    are optional, and most of them only serve previews and warnings.

    >>> curve = Curve(lambda k: 1 / (k + 1))
    >>> curve(3)
    0.25
    """

    at: Rule
    peak: float | None = None
    """The value that the schedule aims for, where it has one."""
    warmup: int = 0
    """The first update after the warmup."""
    end: int | None = None
    """The update at which a decay reaches its floor."""
    marks: tuple[tuple[int, str], ...] = ()
    """The (update, label) of each boundary between phases, for previews."""
    fields: Mapping[str, Rule] = field(default_factory=dict)
    """Other optimizer fields that this schedule sets, such as one-cycle's momentum."""
    groups: Mapping[str, Rule] = field(default_factory=dict)
    """The rates of parameter groups that follow a schedule of their own."""
    absolute: bool = False
    """Whether it states its own rates, so that `optimizer.lr` plays no part."""
    notes: tuple[str, ...] = ()
    """Warnings for the user about how the schedule fits this run."""

    def __call__(self, step: int) -> float:
        return self.at(step)

    def retimed(self, tick: Callable[[int], int], step: Callable[[int], int]) -> Curve:
        """Return a curve whose value at update k is this one's at `tick(k)`.

        `step` is the inverse of `tick`, and moves the warmup, the end and the marks. For a curve
        that counts epochs, `tick` gives an update's epoch, and `step` an epoch's first update.
        """

        def retime(rule: Rule) -> Rule:
            return lambda k: rule(tick(k))

        return replace(
            self,
            at=retime(self.at),
            fields={name: retime(rule) for name, rule in self.fields.items()},
            groups={name: retime(rule) for name, rule in self.groups.items()},
            warmup=max(0, step(self.warmup)),
            end=None if self.end is None else step(self.end),
            marks=tuple((step(k), label) for k, label in self.marks),
        )

    def shrunk(self, total: int, updates: int) -> Curve:
        """Return a curve that goes through this one's first `total` updates in only `updates`.

        Each of its updates stands for a stretch of this curve, and has the value at its middle.
        """
        return self.retimed(
            tick=lambda k: (2 * k + 1) * total // (2 * updates),
            step=lambda tick: round(tick * updates / total),
        )


@dataclass(frozen=True, kw_only=True)
class Schedule(ABC):
    """The base of all schedules. A new one is a frozen dataclass with one method, `define`.

    In the schedules' formulas, k is the number of the update, counted from 0, and the peak is the
    optimizer's rate. A length is a number of updates, or text such as `"2ep"` or `"5%"` of the run.

    - `warmup_steps` is the length W of the warmup. While k < W the rate is multiplied by (k+1)/W,
      unless the schedule has a warmup of its own. `"auto"` is Ma and Yarats' 2 / (1 - beta2)
      updates, but at most 20% of the run.
    - `interval="epoch"` makes k and all lengths count epochs, and the rate hold through each.
    - `offset` gives update k the value of k + offset, warmup included.
    - `fields` maps other optimizer fields, such as `weight_decay`, to schedules for them. The
      optimizer's value of each is its peak.
    - `groups` maps the names of parameter groups to schedules that replace this one for them.

    >>> from dataclasses import dataclass
    >>> from harness.schedules import Curve
    >>> @dataclass(frozen=True, kw_only=True)
    ... class Harmonic(Schedule):
    ...     def define(self, frame):
    ...         return Curve(lambda k: frame.peak / (k + 1))
    >>> curve = Harmonic().bind(100, peak=0.1)
    >>> curve(3)
    0.025
    """

    warmup_steps: Duration = 0
    interval: str = "step"
    offset: Duration = 0
    fields: Mapping[str, Schedule] | None = None
    groups: Mapping[str, Schedule] | None = None

    @abstractmethod
    def define(self, frame: Frame) -> Curve:
        """Return the curve for the run that `frame` describes.

        `interval` and `offset` are applied to it afterwards. So is the warmup, unless the method
        `has_own_warmup` is overridden to return True.
        """

    def has_own_warmup(self) -> bool:
        """Return whether `define` includes the warmup, so that none is to be added."""
        return False

    def is_fixed(self) -> bool:
        """Return whether all rates are known before training, with no metric to react to."""
        return True

    def warmup_length(self, clock: Clock) -> int:
        """Return the warmup as `clock` counts. A port with other keys for it overrides this."""
        return clock.steps("warmup_steps", self.warmup_steps)

    def bind(
        self, duration: Duration, *, peak: float = 1.0, steps_per_epoch: int | None = None
    ) -> Curve:
        """Return the function from an update's number to its rate, in a run of length `duration`.

        `peak` stands for the optimizer's rate. Any length in epochs needs `steps_per_epoch`.
        """
        with epochs_from_argument(steps_per_epoch) as clock:
            run_clock = clock.with_duration("duration", duration)
            return self.curve(Frame(run_clock, check_float("peak", peak)))

    def curve(self, frame: Frame) -> Curve:
        """Fit the schedule to a run, or raise an `InputError` for the key that doesn't fit."""
        if frame.depth > MAX_NESTING:
            raise InputError("", f"schedules nest at most {MAX_NESTING} deep")
        tick_clock = self._tick_clock(frame)
        if self._has_automatic_warmup():
            curve = replace(self, warmup_steps=self._warmup_ticks(frame)).curve(frame)
            _, notes = _automatic_warmup(frame)
            return replace(curve, notes=(*curve.notes, *notes))

        warmup = self.warmup_length(tick_clock)
        offset = tick_clock.steps("offset", self.offset)
        outer_offset = frame.offset  # that of the schedules around this one
        if self._counts_epochs():
            outer_offset = math.ceil(outer_offset / frame.clock.epoch_length(""))
        inner_frame = replace(
            frame,
            clock=tick_clock,
            warmup=warmup,
            offset=offset + outer_offset,
            depth=frame.depth + 1,
        )

        curve = self.define(inner_frame)
        if warmup and not self.has_own_warmup():
            curve = replace(curve, at=_with_linear_warmup(curve.at, warmup))
        curve = replace(curve, warmup=max(curve.warmup, warmup))
        curve = self._in_updates(curve, frame.clock, offset)
        curve = self._with_field_schedules(curve, frame)
        return self._with_group_schedules(curve, frame)

    def warmup_updates(self, frame: Frame) -> int:
        """Return the length of the warmup in updates, whatever the `interval`."""
        ticks = self._warmup_ticks(frame)
        if self._counts_epochs():
            return frame.clock.epoch_start("interval", ticks)
        return ticks

    def _counts_epochs(self) -> bool:
        return check_choice("interval", self.interval, ("step", "epoch")) == "epoch"

    def _has_automatic_warmup(self) -> bool:
        return str(self.warmup_steps).lower() == "auto"

    def _tick_clock(self, frame: Frame) -> Clock:
        """Return the clock that `define` works on. A *tick* of it is an update or an epoch."""
        if self._counts_epochs():
            return frame.clock.in_epochs("interval")
        return frame.clock

    def _warmup_ticks(self, frame: Frame) -> int:
        """Return the length of the warmup in updates or, with `interval=epoch`, in epochs."""
        if not self._has_automatic_warmup():
            return self.warmup_length(self._tick_clock(frame))
        counts_epochs = self._counts_epochs()
        updates, _ = _automatic_warmup(frame)
        if counts_epochs:
            return frame.clock.epochs_begun("interval", updates)
        return updates

    def _in_updates(self, curve: Curve, clock: Clock, offset: int) -> Curve:
        """Apply `interval` and `offset`: turn a curve over ticks into one over updates."""
        if self._counts_epochs():
            return curve.retimed(
                tick=lambda k: clock.epoch(k) + offset,
                step=lambda epoch: clock.epoch_start("interval", epoch - offset),
            )
        if offset:
            return curve.retimed(tick=lambda k: k + offset, step=lambda tick: tick - offset)
        return curve

    def _with_field_schedules(self, curve: Curve, frame: Frame) -> Curve:
        rules = dict(curve.fields)
        for name, schedule in _check_named_schedules("fields", self.fields, frame).items():
            key = f"fields.{name}"
            if name in rules or name == "lr":
                raise InputError(key, "is already set by the main schedule")
            if name not in frame.optimizer:
                hint = suggest(name, set(frame.optimizer) - {"lr"})
                raise InputError(key, f"is not among the optimizer's numeric settings. {hint}")
            peak = frame.optimizer[name]
            field_curve = fit_nested(key, schedule, replace(frame, peak=peak, is_rate=False))
            if peak == 0 and not field_curve.absolute:
                raise InputError(key, f"scales the optimizer's {name}, which is 0")
            rules[name] = field_curve.at
        return replace(curve, fields=rules)

    def _with_group_schedules(self, curve: Curve, frame: Frame) -> Curve:
        rules = {}
        absolute = curve.absolute
        for name, schedule in _check_named_schedules("groups", self.groups, frame).items():
            key = f"groups.{name}"
            group_curve = fit_nested(key, schedule, frame)
            if group_curve.fields:
                raise InputError(key, "may set only the rate, and this sets momentum")
            rules[name] = group_curve.at
            absolute = absolute and group_curve.absolute
        return replace(curve, groups=rules, absolute=absolute)


def fit_nested(key: str, schedule: object, frame: Frame) -> Curve:
    """Return the curve of a schedule that another schedule holds under `key`."""
    if not isinstance(schedule, Schedule):
        example = "{_target_: harness.schedules.Cosine}"
        raise InputError(key, f"must be a schedule, such as {example}, not {schedule!r}")
    if not schedule.is_fixed():
        raise InputError(key, "plateau must be outermost: put the rest under its `schedule`")
    with prefix_keys(key):
        # `fields` and `groups` are fitted to the outermost frame, and are nested all the same.
        return schedule.curve(replace(frame, depth=max(1, frame.depth)))


def _automatic_warmup(frame: Frame) -> tuple[int, tuple[str, ...]]:
    """Return Ma and Yarats' untuned warmup for Adam in updates, and a note if it had to be cut."""
    if "beta2" not in frame.optimizer:
        raise InputError("warmup_steps", "auto needs an optimizer with `betas`, such as adamw")
    updates = round(2 / max(1 - frame.optimizer["beta2"], 1e-12))  # the floor is for a beta2 of 1
    cap = frame.clock.steps("warmup_steps", AUTO_WARMUP_CAP)
    if updates <= cap:
        return updates, ()
    note = f"warmup_steps=auto is cut from {updates} updates to {cap}, {AUTO_WARMUP_CAP} of the run"
    return cap, (note,)


def _with_linear_warmup(rule: Rule, warmup: int) -> Rule:
    def at(k: int) -> float:
        if k < warmup:
            # (k+1)/W, not k/W: no update is wasted at rate zero.
            return rule(k) * ((k + 1) / warmup)
        return rule(k)

    return at


def _check_named_schedules(key: str, schedules: object, frame: Frame) -> Mapping[str, object]:
    """Return the value of `fields` or `groups` as a mapping, which is empty if it is not set."""
    if not schedules:
        return {}
    if frame.depth > 0:
        raise InputError(key, "belongs on the outermost schedule")
    if not isinstance(schedules, Mapping):
        raise InputError(key, f"must map names to schedules, not be {schedules!r}")
    return schedules
