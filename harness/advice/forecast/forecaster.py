"""Fit the law to the loss curves of tried schedules, and forecast those of others."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from harness.advice.forecast.arrays import Floats, Ints
from harness.advice.forecast.band import band_half_widths
from harness.advice.forecast.best_schedule import best_rates
from harness.advice.forecast.curves import MAX_UPDATES, known_steps_per_epoch
from harness.advice.forecast.doubts import (
    OTHER_SETTINGS_SCHEDULED,
    Doubt,
    doubts_about_fit,
    doubts_about_schedule,
)
from harness.advice.forecast.fitting import fit_law, select_points
from harness.advice.forecast.law import Points
from harness.advice.forecast.log_options import LogOptions
from harness.advice.forecast.refusals import check_curves
from harness.advice.forecast.sources import FitSchedule, read_sources
from harness.clock import Duration, epochs_from_argument
from harness.errors import InputError, check_float, check_int, check_type
from harness.schedules import Curve, Explicit, Schedule

log = logging.getLogger(__name__)

_MAX_LEFT_OUT = 6  # each curve that is left out costs another fit
_EVEN_STEPS = 1000  # at which a forecast gives the loss
# The loss moves fast after a jump of the rate, so the largest jumps are followed by more steps.
_MAX_JUMPS = 8
_MIN_JUMP = 0.05  # of the peak
_STEPS_AFTER_JUMP = (-1, 0, 2, 6, 14, 30, 62, 126, 254)


@dataclass(frozen=True, eq=False)
class Forecast:
    """The predicted loss curve of one schedule, as `Forecaster.predict` returns it.

    `steps` holds about 1,000 of the run's updates, counted from 0 and ending with the last. For
    each, `lr` is its rate and `loss` is the loss after it. `low` and `high` bound a band that aims
    to hold the true loss nine times in ten. `doubts` gives the reasons why the band is wider than
    usual, and `trusted` is False if any of them is grave.
    """

    steps: Ints
    lr: Floats
    loss: Floats
    low: Floats
    high: Floats
    doubts: tuple[str, ...]
    trusted: bool

    def is_apart_from(self, other: Forecast) -> bool:
        """Return whether two forecasts' final losses differ by enough to say which is lower.

        Their errors are mostly shared, so a gap of half the larger band's half-width is enough.
        """
        half_width = max(self.high[-1] - self.loss[-1], other.high[-1] - other.loss[-1])
        return bool(abs(self.loss[-1] - other.loss[-1]) > half_width / 2)


class Forecaster:
    """Predicts the loss of untried schedules, from the loss curves of a few tried ones.

    Each of `sources` is a run folder, a sweep folder, another trainer's log or its folder, or two
    logs as `LOSS.csv+RATES.csv`. The runs may differ only in schedule, peak and length.
    `metric` names the loss to fit, which by default is the validation loss. `step_column` and
    `rate_column` name a log's columns, and `steps_per_epoch` is for a log by epoch. `step_unit`
    says whether the losses' steps count "updates" or "epochs". `schedules` has a curve for each
    log without rates, such as `Cosine().bind(1000, peak=1e-3)`. The fit is made at once, and
    `fit_error` is its mean relative error.
    """

    def __init__(
        self,
        sources: Iterable[str | Path] | str | Path,
        metric: str | None = None,
        *,
        step_column: str | None = None,
        rate_column: str | None = None,
        steps_per_epoch: int | None = None,
        step_unit: str | None = None,
        schedules: Sequence[Curve | FitSchedule] = (),
    ) -> None:
        if isinstance(sources, str | Path):
            sources = [sources]
        if steps_per_epoch is not None:
            steps_per_epoch = check_int("--steps-per-epoch", steps_per_epoch, high=MAX_UPDATES)
        if not isinstance(schedules, Sequence) or not all(map(callable, schedules)):
            cause = "must be a list of curves, such as [Cosine().bind(1000, peak=1e-3)]"
            raise InputError("schedules", cause)
        options = LogOptions(metric, step_column, rate_column, steps_per_epoch, step_unit)
        curves = read_sources(sources, options, schedules)
        self._diverged = [curve for curve in curves if curve.diverged]
        for curve in self._diverged:
            log.warning("%s diverged, and is left out of the fit", curve.name)
        stable_curves = [curve for curve in curves if not curve.diverged]
        fitted_curves, points = select_points(stable_curves)
        check_curves(fitted_curves)

        self.runs = fitted_curves
        """The loss curves that were fitted."""
        self._points = points
        self._law = fit_law(points)
        errors = np.concatenate([self._law.relative_errors(run) for run in points])
        self.fit_error = float(abs(errors).mean())
        """The mean relative error on the losses that were fitted."""
        self._fit_doubts = list(doubts_about_fit(self.runs, self.fit_error))

    @property
    def peak(self) -> float:
        """The highest rate in the fitted runs."""
        return self._law.peak

    @cached_property
    def left_out_errors(self) -> list[tuple[str, float, float]]:
        """How well up to six of the curves are each forecast by a fit to the others alone.

        Each item is a curve's name, its mean relative error and its final relative error.
        """
        if len(self.runs) == 1:
            return []
        stride = math.ceil(len(self.runs) / _MAX_LEFT_OUT)
        results = []
        for index in range(0, len(self.runs), stride):
            other_points = self._points[:index] + self._points[index + 1 :]
            law = fit_law(other_points, initial_shape=self._law.shape)
            errors = abs(law.relative_errors(self._points[index]))
            results.append((self.runs[index].name, float(errors.mean()), float(errors[-1])))
        return results

    def predict(
        self,
        schedule: Schedule,
        duration: Duration,
        *,
        peak: float | None = None,
        steps_per_epoch: int | None = None,
    ) -> Forecast:
        """Return the `Forecast` for a run of `duration` with this schedule.

        `peak` is the optimizer's rate, by default the highest that was fitted. `steps_per_epoch`
        is needed if a length is in epochs.
        """
        check_type("schedule", schedule, Schedule, "harness.schedules.Cosine()")
        total = _count_updates(duration, steps_per_epoch)
        if peak is None:
            peak = self.peak
        curve = schedule.bind(total, peak=peak, steps_per_epoch=steps_per_epoch)
        return self.predict_bound(schedule, curve, total, steps_per_epoch)

    def optimize(
        self, duration: Duration, *, peak: float | None = None, steps_per_epoch: int | None = None
    ) -> Explicit:
        """Return the schedule with the lowest forecast final loss, for a run of `duration`.

        It has the fitted runs' warmup, and never rises after that. Its peak is `peak`, or by
        default the best one within the range of the fitted peaks.
        """
        total = _count_updates(duration, steps_per_epoch)
        if peak is None:
            fitted_peaks = [curve.peak for curve in self.runs]
            peak_range = (min(fitted_peaks), max(fitted_peaks))
        else:
            peak = check_float("peak", peak, strict=True)
            peak_range = (peak, peak)
        warmup = int(np.median([curve.warmup for curve in self.runs]))
        if total < 2 * warmup + 10:
            raise InputError(
                "trainer.duration",
                f"is too short to optimise: the fitted warmup is {warmup:,} updates",
            )
        rates = best_rates(self._law, total, warmup, peak_range)
        return Explicit(rates=rates.tolist())

    def predict_bound(
        self, schedule: Schedule, curve: Curve, total: int, steps_per_epoch: int | None
    ) -> Forecast:
        """Return the forecast for `curve`, which is `schedule` bound to `total` updates."""
        if not schedule.is_fixed():
            raise InputError(
                "scheduler", "plateau's rates depend on the losses, so they can't be forecast"
            )
        total = _count_updates(total, None)
        rates = np.fromiter(map(curve.at, range(total)), float, total)
        extra_doubts = []
        if curve.fields or curve.groups:
            extra_doubts.append(OTHER_SETTINGS_SCHEDULED)
        return self.predict_rates(rates, steps_per_epoch, extra_doubts)

    def predict_rates(
        self, rates: Floats, steps_per_epoch: int | None, extra_doubts: Sequence[Doubt] = ()
    ) -> Forecast:
        """Return the forecast for a run that has these rates, one for each update."""
        if not np.isfinite(rates).all() or rates.min() < 0 or rates.max() == 0:
            raise InputError(
                "scheduler", "its rates must be finite, not negative, and not all zero"
            )
        # Repeated data matters in the fitted runs as it does in this one, so take the longer.
        epoch_length = steps_per_epoch or known_steps_per_epoch(self.runs) or math.inf
        epochs = max(len(rates), self._law.length) / epoch_length
        doubts = list(self._fit_doubts)
        doubts += doubts_about_schedule(rates, self.runs, self._diverged, epochs)
        doubts += extra_doubts

        steps = _steps_to_forecast(rates)
        # The law has no bound towards the first update, where a real loss has one.
        highest_loss = 2 * max(curve.losses.max() for curve in self.runs)
        loss = np.minimum(self._law.losses(rates, steps), highest_loss)
        half_widths = band_half_widths(rates, steps, self._points, self.fit_error, doubts)
        return Forecast(
            steps=steps,
            lr=rates[steps],
            loss=loss,
            low=np.maximum(loss * (1 - half_widths), 0),
            high=loss * (1 + half_widths),
            doubts=tuple(doubt.reason for doubt in doubts),
            trusted=not any(doubt.is_grave for doubt in doubts),
        )

    def fitted_losses(self) -> list[Points]:
        """Return the law's losses for each of `runs`, at the steps where it was fitted."""
        fitted = []
        for rates, steps, _ in self._points:
            fitted.append(Points(rates, steps, self._law.losses(rates, steps)))
        return fitted


def _count_updates(duration: Duration, steps_per_epoch: int | None) -> int:
    """Return a duration in updates. One that is too long to forecast is refused."""
    with epochs_from_argument(steps_per_epoch) as clock:
        total = clock.with_duration("duration", duration).total
    if total > MAX_UPDATES:
        raise InputError("trainer.duration", f"a forecast is for at most {MAX_UPDATES:,} updates")
    return total


def _steps_to_forecast(rates: Floats) -> Ints:
    """Spread steps evenly over the run, and more closely after the largest jumps of the rate."""
    even_steps = np.rint(np.linspace(0, len(rates) - 1, min(len(rates), _EVEN_STEPS)))
    jumps = abs(np.diff(rates, prepend=rates[0]))
    steps_near_jumps = []
    for step in np.argsort(jumps)[-_MAX_JUMPS:]:
        if jumps[step] > _MIN_JUMP * rates.max():
            steps_near_jumps += [step + offset for offset in _STEPS_AFTER_JUMP]
    steps = np.concatenate([even_steps, steps_near_jumps])
    return np.unique(steps[steps < len(rates)].astype(np.int64))
