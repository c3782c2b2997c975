"""Fit tried schedules, and forecast others."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.advice.forecast import doubts
from harness.advice.forecast.doubts import Doubt
from harness.advice.forecast.law import Law, Points
from harness.advice.forecast.optimum import best_rates
from harness.advice.forecast.pools import Floats
from harness.advice.forecast.sources import MAX_UPDATES, Tried, read_sources
from harness.clock import Duration, epochs_from_argument
from harness.errors import InputError, check_float, check_type
from harness.schedules import Curve, Explicit, Schedule

log = logging.getLogger(__name__)

_SETTLED = 0.12
"""The law is fitted from this share of the longest run on: it does not describe the first fall."""
_FEWEST_POINTS, _MOST_POINTS, _MOST_LEFT_OUT = 4, 256, 6
_BAND = 0.004
_ROWS = 1000


@dataclass(frozen=True, eq=False)
class Forecast:
    """The loss after each of `steps`, which count updates from 0 and end with the last."""

    steps: NDArray[np.int64]
    lr: Floats
    loss: Floats
    low: Floats
    high: Floats
    """With `low`, a band that aims to hold the truth nine times in ten."""
    doubts: tuple[str, ...]
    trusted: bool

    def is_apart_from(self, other: Forecast) -> bool:
        """Whether the final losses differ by enough to order them. Errors are mostly shared."""
        widest = max(own.high[-1] - own.loss[-1] for own in (self, other))
        return bool(abs(self.loss[-1] - other.loss[-1]) > widest / 2)


class Forecaster:
    """A source is a run folder, a sweep folder, a CSV log, or two logs as `LOSS.csv+RATES.csv`."""

    def __init__(
        self, sources: Iterable[str | Path] | str | Path, metric: str | None = None
    ) -> None:
        tried = read_sources([sources] if isinstance(sources, str | Path) else sources, metric)
        self._diverged = [run for run in tried if run.diverged]
        for run in self._diverged:
            log.warning("%s diverged, and is left out of the fit", run.name)
        self.runs, self._points = _usable([run for run in tried if not run.diverged])
        doubts.refuse_unfit(self.runs)
        self._law = Law.fitted(self._points)
        errors = np.concatenate([self._law.errors(points) for points in self._points])
        self.fit_error = float(abs(errors).mean())
        """The mean relative error on the losses that were fitted."""
        self._doubts = list(doubts.of_the_runs(self.runs))
        if self.fit_error > 0.01:
            reason = f"the law fits these curves badly, with a mean error of {self.fit_error:.1%}"
            self._doubts.append(Doubt(reason, 0, self.fit_error > 0.03))

    @property
    def peak(self) -> float:
        """The highest fitted rate."""
        return self._law.peak

    @cached_property
    def left_out_errors(self) -> list[tuple[str, float, float]]:
        """For a few curves: the name, and the mean and final relative error of a fit without it."""
        found = []
        for i in range(len(self.runs))[:: math.ceil(len(self.runs) / _MOST_LEFT_OUT)]:
            if others := [own for j, own in enumerate(self._points) if j != i]:
                errors = abs(Law.fitted(others, self._law.shape).errors(self._points[i]))
                found.append((self.runs[i].name, float(errors.mean()), float(errors[-1])))
        return found

    def predict(
        self,
        schedule: Schedule,
        duration: Duration,
        *,
        peak: float | None = None,
        steps_per_epoch: int | None = None,
    ) -> Forecast:
        """`peak` is the optimizer's rate, by default the highest that was fitted."""
        check_type("schedule", schedule, Schedule, "harness.schedules.Cosine()")
        total = _updates(duration, steps_per_epoch)
        curve = schedule.bind(
            total, peak=self.peak if peak is None else peak, steps_per_epoch=steps_per_epoch
        )
        return self.of_curve(schedule, curve, total, steps_per_epoch)

    def optimize(
        self, duration: Duration, *, peak: float | None = None, steps_per_epoch: int | None = None
    ) -> Explicit:
        """The schedule with the lowest forecast: the fitted runs' warmup, then no rise."""
        total, peaks = (
            _updates(duration, steps_per_epoch),
            [float(r.rates.max()) for r in self.runs],
        )
        span = (
            (min(peaks), max(peaks))
            if peak is None
            else (check_float("peak", peak, strict=True),) * 2
        )
        warmup = int(np.median([run.warmup for run in self.runs]))
        if total < 2 * warmup + 10:
            raise InputError(
                "trainer.duration",
                f"is too short to optimise: the fitted warmup is {warmup:,} updates",
            )
        return Explicit(rates=best_rates(self._law, total, warmup, span).tolist())

    def of_curve(
        self, schedule: Schedule, curve: Curve, total: int, steps_per_epoch: int | None
    ) -> Forecast:
        if not schedule.is_fixed():
            raise InputError(
                "scheduler", "plateau's rates depend on the losses, so they can't be forecast"
            )
        rates = np.fromiter(map(curve.at, range(_updates(total, None))), float, total)
        more = [
            Doubt("it also schedules other settings or groups, which the law does not see", 0.01)
        ]
        return self.of_rates(rates, steps_per_epoch, more if curve.fields or curve.groups else ())

    def of_rates(
        self, rates: Floats, steps_per_epoch: int | None, more: Sequence[Doubt] = ()
    ) -> Forecast:
        if not (np.isfinite(rates).all() and rates.min() >= 0 < rates.max()):
            raise InputError(
                "scheduler", "its rates must be finite, not negative, and not all zero"
            )
        epoch = steps_per_epoch or next(
            (r.steps_per_epoch for r in self.runs if r.steps_per_epoch), math.inf
        )
        epochs = max(len(rates), self._law.length) / epoch
        found = [
            *self._doubts,
            *doubts.of_the_schedule(rates, self.runs, self._diverged, epochs),
            *more,
        ]
        steps = _spread(rates)
        loss = np.minimum(
            self._law.losses(rates, steps), 2 * max(run.losses.max() for run in self.runs)
        )
        # Noise widens it, and so does each doubling past the fitted updates or back before them.
        later = np.log2(np.maximum((steps + 1) / self._law.length, 1))
        first = min(points.rates[: points.steps[0] + 1].sum() for points in self._points)
        earlier = np.log2(np.maximum(first / np.maximum(np.cumsum(rates)[steps], first / 2**20), 1))
        floor = math.hypot(_BAND, 3.5 * self.fit_error)
        half = floor * (1 + later) + 0.1 * earlier + sum(doubt.widening for doubt in found)
        return Forecast(
            steps,
            rates[steps],
            loss,
            np.maximum(loss * (1 - half), 0),
            loss * (1 + half),
            tuple(doubt.reason for doubt in found),
            not any(doubt.is_grave for doubt in found),
        )

    def fitted_curves(self) -> list[Points]:
        """The law's losses for each run, where it was fitted."""
        return [own._replace(losses=self._law.losses(own.rates, own.steps)) for own in self._points]

    def final_loss(self, rates: Floats) -> float:
        return float(self._law.losses(rates, np.array([len(rates) - 1]))[0])


def _usable(runs: Sequence[Tried]) -> tuple[list[Tried], list[Points]]:
    """Those with enough losses, and the points to fit: a dense log's are averaged."""
    start, kept, points, short = (
        _SETTLED * max((len(run.rates) for run in runs), default=0),
        [],
        [],
        [],
    )
    for run in runs:
        late = run.steps >= max(start, min(run.warmup, 3 * start) - 1)
        if late.sum() < _FEWEST_POINTS:
            short.append(run.name)
            continue
        own: list[Any] = [run.steps[late], run.losses[late]]
        if late.sum() > _MOST_POINTS:
            own = [
                np.array([part.mean() for part in np.array_split(column, _MOST_POINTS)])
                for column in own
            ]
        kept.append(run)
        points.append(Points(run.rates, np.rint(own[0]).astype(np.int64), own[1]))
    advice = (
        f"fewer than {_FEWEST_POINTS} losses past the first {_SETTLED:.0%} of the longest run. "
        "Evaluate more often, as experiment=forecast_pilots does"
    )
    if not kept:
        raise InputError(
            "",
            "no curve can be fitted: "
            f"{f'each has {advice}' if runs else 'none trained without diverging'}",
        )
    for name in short:
        log.warning("%s is left out: it has %s", name, advice)
    return kept, points


def _updates(duration: Duration, steps_per_epoch: int | None) -> int:
    with epochs_from_argument(steps_per_epoch) as units:
        total = units.with_duration("duration", duration).total
    if total > MAX_UPDATES:
        raise InputError("trainer.duration", f"a forecast is for at most {MAX_UPDATES:,} updates")
    return total


def _spread(rates: Floats) -> NDArray[np.int64]:
    """Evenly over the run, and more closely after the largest jumps of the rate."""
    jumps = abs(np.diff(rates, prepend=rates[0]))
    largest = [k for k in np.argsort(jumps)[-8:] if jumps[k] > 0.05 * rates.max()]
    near = [k - 2 + 2**power for k in largest for power in range(9)]
    steps = np.concatenate([np.rint(np.linspace(0, len(rates) - 1, min(len(rates), _ROWS))), near])
    return np.unique(steps[steps < len(rates)].astype(np.int64))
