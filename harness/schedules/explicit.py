"""Absolute rates, written out."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
from pathlib import Path

from harness.clock import Duration, nearest_step
from harness.errors import InputError, flag, items, number
from harness.schedules.base import Curve, Frame, Schedule
from harness.schedules.rates_file import read_rates


@dataclass(frozen=True, kw_only=True)
class Explicit(Schedule):
    """Rates from (rate, duration) `phases`, a list of `rates`, or a CSV `file`; the last holds."""

    phases: Sequence[Sequence[Duration]] | None = None
    rates: Sequence[float] | None = None
    file: str | Path | None = None
    stretch: bool = False
    peak: float | None = None

    def define(self, frame: Frame) -> Curve:
        sources = [key for key in ("phases", "rates", "file") if getattr(self, key) is not None]
        if len(sources) != 1:
            found = " and ".join(sources) or "none"
            raise InputError("", f"set exactly one of phases, rates and file (found {found})")
        stretch = flag("stretch", self.stretch)
        if self.phases is not None:
            return self._from_phases(frame, stretch)
        if self.file is not None:
            rates = read_rates(Path(self.file), by_epoch=frame.clock.counts_epochs)
        else:
            rates = [number(f"rates[{i}]", r) for i, r in enumerate(items("rates", self.rates))]
        rates, count = self._rescaled(rates), len(rates)
        span = frame.clock.total if stretch else count
        return Curve(
            lambda k: rates[min(k * count // span, count - 1)],
            peak=max(rates),
            end=span,
            absolute=True,
        )

    def _from_phases(self, frame: Frame, stretch: bool) -> Curve:
        rates, lengths = [], []
        for i, phase in enumerate(items("phases", self.phases)):
            key = f"phases[{i}]"
            if not isinstance(phase, list | tuple) or len(phase) != 2:
                raise InputError(key, f"must be [rate, duration], such as [0.1,5ep], not {phase!r}")
            rates.append(number(key, phase[0]))
            lengths.append(frame.clock.exact(key, phase[1]))
            if not lengths[-1]:
                raise InputError(key, "lasts no time: a phase is [rate, duration]")
        scale = Fraction(frame.clock.total) / sum(lengths) if stretch else 1
        *starts, end = (nearest_step(edge * scale) for edge in accumulate(lengths))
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
        peak, highest = number("peak", self.peak), max(rates)
        if not highest:
            raise InputError("peak", "can't rescale rates that are all zero")
        return [rate / highest * peak for rate in rates]
