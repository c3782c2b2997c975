"""Schedules made of other schedules."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from harness.clock import Clock, Duration, nearest_step
from harness.errors import InputError, check_choice, check_float, check_list, prefix_keys
from harness.schedules.base import MARKED_REPEATS, Curve, Frame, Rule, Schedule, fit_nested


@dataclass(frozen=True, kw_only=True)
class Chain(Schedule):
    """Plays schedules one after another, like torch's `SequentialLR`.

    Each of `phases` is a mapping with a `schedule`, a `duration`, and optionally a `scale` that
    multiplies its rates. Each schedule is fitted to its phase as if that were the whole run. The
    last phase may leave `duration` out, to take the rest of the run.

    >>> from harness.schedules import Constant, Linear
    >>> hold = {"schedule": Constant(), "duration": 2, "scale": 0.1}
    >>> curve = Chain(phases=[hold, {"schedule": Linear()}]).bind(4)
    >>> [round(curve(k), 3) for k in range(4)]
    [0.1, 0.1, 1.0, 0.5]
    """

    phases: Sequence[Mapping[str, Any]]

    def define(self, frame: Frame) -> Curve:
        phases = check_list("phases", self.phases)
        starts = []
        curves = []
        exact_end = Fraction(0)  # carried unrounded, so that the phases add up
        for index, phase in enumerate(phases):
            start = nearest_step(exact_end)
            with prefix_keys(f"phases[{index}]"):
                is_last = index == len(phases) - 1
                exact_end = _phase_end(phase, exact_end, frame.clock, is_last)
                length = max(1, nearest_step(exact_end) - start)
                curves.append(_fit_phase(phase, frame, start, length))
            starts.append(start)
        end = nearest_step(exact_end)

        fields = {}
        for name in _scheduled_fields(curves):
            # In a phase that doesn't schedule the field, it has the optimizer's value.
            unscheduled = _constant(frame.optimizer.get(name, 0.0))
            rules = [curve.fields.get(name, unscheduled) for curve in curves]
            fields[name] = _in_sequence(rules, starts, end)

        return Curve(
            _in_sequence([curve.at for curve in curves], starts, end),
            warmup=curves[0].warmup,
            end=end,
            marks=tuple((k, f"phase {number}") for number, k in enumerate(starts[1:], start=2)),
            fields=fields,
            absolute=all(curve.absolute for curve in curves),
            notes=_all_notes(curves),
        )


@dataclass(frozen=True, kw_only=True)
class Repeat(Schedule):
    """Fits `schedule` to the length `period`, and plays it again and again.

    Each round's rates are `gamma` times those of the round before.

    >>> from harness.schedules import Linear
    >>> curve = Repeat(schedule=Linear(), period=2, gamma=0.5).bind(4)
    >>> [round(curve(k), 3) for k in range(4)]
    [1.0, 0.5, 0.5, 0.25]
    """

    schedule: Schedule
    period: Duration = "25%"
    gamma: float = 1.0

    def define(self, frame: Frame) -> Curve:
        period = frame.clock.period("period", self.period)
        gamma = check_float("gamma", self.gamma, 0, 1)
        one_round = _fit_as_whole_run(self.schedule, frame, 0, period)
        # The values repeat, while the warmup keeps the length that it has in the first round.
        looped = one_round.retimed(tick=lambda k: k % period, step=lambda k: k)
        return replace(
            looped,
            at=lambda k: looped.at(k) * gamma ** (k // period),
            end=None,
            marks=tuple((period * n, "restart") for n in range(1, MARKED_REPEATS + 1)),
        )


@dataclass(frozen=True, kw_only=True)
class Product(Schedule):
    """Multiplies the values of several `schedules`, like torch's `ChainedScheduler`.

    The first has the optimizer's rate as its peak. The others have a peak of 1, so they only shape.

    >>> from harness.schedules import Exponential, Linear
    >>> curve = Product(schedules=[Linear(), Exponential(gamma=0.5)]).bind(4)
    >>> [round(curve(k), 3) for k in range(4)]
    [1.0, 0.375, 0.125, 0.031]
    """

    schedules: Sequence[Schedule]

    def define(self, frame: Frame) -> Curve:
        curves = []
        for index, schedule in enumerate(check_list("schedules", self.schedules)):
            peak = frame.peak if index == 0 else 1.0
            curves.append(fit_nested(f"schedules[{index}]", schedule, replace(frame, peak=peak)))

        fields: dict[str, Rule] = {}
        marks: list[tuple[int, str]] = []
        for curve in curves:
            if fields.keys() & curve.fields.keys():
                raise InputError("schedules", "two of them set the momentum")
            fields.update(curve.fields)
            marks.extend(curve.marks)

        return Curve(
            lambda k: math.prod(curve.at(k) for curve in curves),
            warmup=max(curve.warmup for curve in curves),
            marks=tuple(sorted(marks)),
            fields=fields,
            absolute=curves[0].absolute,
            notes=_all_notes(curves),
        )


def _phase_end(phase: object, start: Fraction, clock: Clock, is_last: bool) -> Fraction:
    """Check the keys of a chain's phase, and return the unrounded update at which it ends."""
    if not isinstance(phase, Mapping):
        raise InputError("", "must be a mapping with a schedule and a duration")
    for key in phase:
        check_choice(key, key, ("schedule", "duration", "scale"))
    if phase.get("duration") is not None:
        return start + clock.exact_steps("duration", phase["duration"], start)
    if not is_last:
        raise InputError("duration", "only the last phase may leave it out")
    return max(start + 1, Fraction(clock.total))


def _fit_phase(phase: Mapping[str, Any], frame: Frame, start: int, length: int) -> Curve:
    """Return the curve of a chain's phase, with its `scale` applied."""
    scale = check_float("scale", phase.get("scale", 1))
    scaled_frame = replace(frame, peak=frame.peak * scale)
    curve = _fit_as_whole_run(phase.get("schedule"), scaled_frame, start, length)
    if curve.absolute and scale != 1:
        raise InputError("scale", "has no effect on absolute rates: use their `peak`")
    return curve


def _fit_as_whole_run(schedule: object, frame: Frame, start: int, length: int) -> Curve:
    """Fit a nested schedule as if the `length` updates from `start` on were the whole run."""
    clock = frame.clock.phase(start, length)
    return fit_nested("schedule", schedule, replace(frame, clock=clock, offset=0))


def _in_sequence(rules: Sequence[Rule], starts: Sequence[int], end: int) -> Rule:
    """Join rules so that each counts from 0 at its own start. The value at `end` holds after it."""

    def at(k: int) -> float:
        k = min(k, end)
        index = bisect_right(starts, k) - 1
        return rules[index](k - starts[index])

    return at


def _constant(value: float) -> Rule:
    return lambda k: value


def _scheduled_fields(curves: Sequence[Curve]) -> list[str]:
    """Return the optimizer fields that any of the curves sets, in order of first appearance."""
    names: list[str] = []
    for curve in curves:
        names += [name for name in curve.fields if name not in names]
    return names


def _all_notes(curves: Sequence[Curve]) -> tuple[str, ...]:
    notes: list[str] = []
    for curve in curves:
        notes.extend(curve.notes)
    return tuple(notes)
