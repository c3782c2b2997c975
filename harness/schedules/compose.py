"""Schedules made of other schedules."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from harness.clock import Duration, nearest_step
from harness.errors import InputError, check_choice, check_float, check_list, prefix_keys
from harness.schedules.base import Curve, Frame, Rule, Schedule, member


def _fitted(key: str, schedule: object, frame: Frame, span: range, peak: float) -> Curve:
    """A member's curve, in a run of its own over those updates."""
    clock = frame.clock.phase(span.start, len(span))
    return member(key, schedule, replace(frame, clock=clock, peak=peak, offset=0))


@dataclass(frozen=True, kw_only=True)
class Chain(Schedule):
    """Phases in sequence, each a mapping with a `schedule`, a `duration` and optionally a `scale`.

    Each schedule is fitted to its phase as if that were the run. The last phase may leave
    `duration` out, to take the rest.
    """

    phases: Sequence[Mapping[str, Any]]

    def define(self, frame: Frame) -> Curve:
        starts, curves, edge = [], [], Fraction(0)
        for i, phase in enumerate(check_list("phases", self.phases)):
            starts.append(nearest_step(edge))
            with prefix_keys(f"phases[{i}]"):
                edge = self._end_of(phase, edge, frame, last=i == len(self.phases) - 1)
                span = range(starts[-1], max(starts[-1] + 1, nearest_step(edge)))
                scale = check_float("scale", phase.get("scale", 1))
                curve = _fitted("schedule", phase.get("schedule"), frame, span, frame.peak * scale)
                if curve.absolute and scale != 1:
                    raise InputError("scale", "has no effect on absolute rates: use their `peak`")
                curves.append(curve)
        end = nearest_step(edge)

        def joined(rules: list[Rule]) -> Rule:
            def at(k: int) -> float:
                k = min(k, end)
                i = bisect_right(starts, k) - 1
                return rules[i](k - starts[i])

            return at

        def field(name: str) -> Rule:
            base = frame.optimizer.get(name, 0.0)
            return joined([curve.fields.get(name, lambda k: base) for curve in curves])

        return Curve(
            joined([curve.at for curve in curves]),
            warmup=curves[0].warmup,
            end=end,
            marks=tuple((k, f"phase {i}") for i, k in enumerate(starts[1:], 2)),
            fields={name: field(name) for curve in curves for name in curve.fields},
            absolute=all(curve.absolute for curve in curves),
            notes=tuple(note for curve in curves for note in curve.notes),
        )

    @staticmethod
    def _end_of(phase: object, start: Fraction, frame: Frame, last: bool) -> Fraction:
        if not isinstance(phase, Mapping):
            raise InputError("", "must be a mapping with a schedule and a duration")
        for key in phase:
            check_choice(key, key, ("schedule", "duration", "scale"))
        if phase.get("duration") is not None:
            return start + frame.clock.exact("duration", phase["duration"], start)
        if not last:
            raise InputError("duration", "only the last phase may leave it out")
        return max(start + 1, Fraction(frame.clock.total))


@dataclass(frozen=True, kw_only=True)
class Repeat(Schedule):
    """One schedule fitted to `period` and played again and again, times `gamma` each round."""

    schedule: Schedule
    period: Duration = "25%"
    gamma: float = 1.0

    def define(self, frame: Frame) -> Curve:
        period, gamma = (
            frame.clock.period("period", self.period),
            check_float("gamma", self.gamma, 0, 1),
        )
        once = _fitted("schedule", self.schedule, frame, range(period), frame.peak)
        looped = once.retimed(lambda k: k % period, lambda k: k)
        return replace(
            looped,
            at=lambda k: looped.at(k) * gamma ** (k // period),
            end=None,
            marks=tuple((period * n, "restart") for n in range(1, 9)),
        )


@dataclass(frozen=True, kw_only=True)
class Product(Schedule):
    """The first schedule, times each of the others taken at a peak of 1."""

    schedules: Sequence[Schedule]

    def define(self, frame: Frame) -> Curve:
        curves = [
            member(f"schedules[{i}]", schedule, replace(frame, peak=1.0) if i else frame)
            for i, schedule in enumerate(check_list("schedules", self.schedules))
        ]
        fields = [item for curve in curves for item in curve.fields.items()]
        if len(dict(fields)) < len(fields):
            raise InputError("schedules", "two of them set the momentum")
        return Curve(
            lambda k: math.prod(curve.at(k) for curve in curves),
            warmup=max(curve.warmup for curve in curves),
            marks=tuple(sorted(mark for curve in curves for mark in curve.marks)),
            fields=dict(fields),
            absolute=curves[0].absolute,
            notes=tuple(note for curve in curves for note in curve.notes),
        )
