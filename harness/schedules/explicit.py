"""Absolute rates, written out."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from harness.clock import Duration, nearest_step
from harness.errors import InputError, check_bool, check_float, check_list
from harness.schedules.base import Curve, Frame, Schedule
from harness.schedules.rates_file import Rates, read_rates

_MOST_MARKS = 12


@dataclass(frozen=True, kw_only=True)
class Explicit(Schedule):
    """Rates from (rate, duration) `phases`, a list of `rates`, or a CSV `file`; the last holds."""

    phases: Sequence[Sequence[Duration]] | None = None
    rates: Sequence[float] | None = None
    file: str | Path | None = None
    stretch: bool = False
    peak: float | None = None
    interpolate: bool | None = None

    def define(self, frame: Frame) -> Curve:
        sources = [key for key in ("phases", "rates", "file") if getattr(self, key) is not None]
        if len(sources) != 1:
            found = " and ".join(sources) or "none"
            raise InputError("", f"set exactly one of phases, rates and file (found {found})")
        stretch = check_bool("stretch", self.stretch)
        joined = check_bool("interpolate", self.interpolate or False)
        if self.phases is not None:
            if joined:
                raise InputError("interpolate", "joins the rows of a file or of rates, not phases")
            return self._from_phases(frame, stretch)
        if self.file is not None:
            given = read_rates(Path(self.file), by_epoch=frame.clock.counts_epochs)
        else:
            given = Rates(
                [
                    check_float(f"rates[{i}]", r)
                    for i, r in enumerate(check_list("rates", self.rates))
                ]
            )
        rates, count = self._rescaled(given.values), len(given.values)
        if given.places is not None or joined:
            return _placed(given._replace(values=rates), frame, stretch, joined)
        span = frame.clock.total if stretch else count
        return Curve(
            lambda k: rates[min(k * count // span, count - 1)],
            peak=max(rates),
            end=span,
            absolute=True,
        )

    def _from_phases(self, frame: Frame, stretch: bool) -> Curve:
        rates, durations = [], []
        for i, phase in enumerate(check_list("phases", self.phases)):
            key = f"phases[{i}]"
            if not isinstance(phase, list | tuple) or len(phase) != 2:
                raise InputError(key, f"must be [rate, duration], such as [0.1,5ep], not {phase!r}")
            rates.append(check_float(key, phase[0]))
            durations.append(phase[1])
            if not frame.clock.exact(key, phase[1]):
                raise InputError(key, "lasts no time: a phase is [rate, duration]")
        *starts, end = map(nearest_step, frame.clock.edges("phases", durations, stretch))
        rates = self._rescaled(rates)
        return Curve(
            lambda k: rates[bisect_right(starts, k)],
            peak=max(rates),
            end=end,
            marks=tuple((k, f"phase {i}") for i, k in enumerate(starts, 2)),
            absolute=True,
        )

    def _rescaled(self, rates: list[float]) -> list[float]:
        if self.peak is None:
            return rates
        peak, highest = check_float("peak", self.peak), max(rates)
        if not highest:
            raise InputError("peak", "can't rescale rates that are all zero")
        return [rate / highest * peak for rate in rates]


def _placed(given: Rates, frame: Frame, stretch: bool, joined: bool) -> Curve:
    """Each rate holds until the next or, `joined`, runs to it in a straight line."""
    rates, places = given.values, given.places or range(len(given.values))
    if stretch:  # a last rate that holds lasts as long as the one before it
        span = places[-1] if joined or len(places) < 2 else 2 * places[-1] - places[-2]
        scale = (frame.clock.total - joined) / (span or 1)
    else:
        scale = frame.clock.epoch_length("file") if given.in_epochs else 1
    exact = [place * scale for place in places]
    if given.in_epochs and frame.clock.batch_schedule:  # its epochs differ in length
        times = frame.clock.extent("ep") / Fraction(span or 1) if stretch else 1
        exact = [float(frame.clock.along("file", Fraction(p) * times, "ep")) for p in places]
    starts = [place if joined else math.floor(place + 0.5) for place in exact]

    def at(k: int) -> float:
        row = bisect_right(starts, k) - 1
        if not (joined and 0 <= row < len(rates) - 1):
            return rates[max(row, 0)]
        share = (k - starts[row]) / (starts[row + 1] - starts[row])
        return rates[row] * (1 - share) + rates[row + 1] * share

    marks = (
        tuple((math.ceil(k), f"row {i}") for i, k in enumerate(starts[1:], 2))
        if len(starts) <= _MOST_MARKS
        else ()
    )
    highest = max(at(round(k)) for k in starts) if joined else max(rates)
    return Curve(at, peak=highest, end=math.ceil(starts[-1]), marks=marks, absolute=True)
