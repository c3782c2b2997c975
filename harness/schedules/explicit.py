"""The schedule whose rates the user writes out, in the config or in a file."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from harness.clock import Clock, Duration, nearest_step
from harness.errors import InputError, check_bool, check_float, check_list, check_type
from harness.logs.resumed import begins_midway
from harness.schedules.base import Curve, Frame, Schedule
from harness.schedules.rates_file import Rates, RatesFile, read_rates

_MAX_MARKED_ROWS = 12  # a preview marks no rows of a longer file
_NOTED_END = 0.02  # of the run: a shorter stretch past the end of a log gets no warning


@dataclass(frozen=True, kw_only=True)
class Explicit(Schedule):
    """Follows rates that are written out. The last one holds, and the optimizer's rate is unused.

    Set exactly one of these:

    - `phases`: pairs of a rate and a duration, such as `[[0.01, "5ep"], [0.1, "50%"]]`.
    - `rates`: one rate for each update, or with `interval="epoch"` for each epoch.
    - `file`: a table or a trainer's log with a column of rates: CSV, JSON Lines, a
      `trainer_state.json` or TensorBoard's event files. A column of steps or epochs, if it has one,
      says where each rate belongs. `rate_column` and `step_column` name them where that is needed.
      The logs of a resumed run are joined by a plus, or given as a list, in their order.

    `stretch` fits the rates to the run's length, and `peak` rescales them to that maximum.
    `interpolate` joins the rows of `rates` or `file` by straight lines. That is the default for a
    log of every few updates in a format other than CSV, and for Lightning's `metrics.csv`.

    >>> curve = Explicit(phases=[[0.01, 2], [0.1, 2]]).bind(5)
    >>> [round(curve(k), 3) for k in range(5)]
    [0.01, 0.01, 0.1, 0.1, 0.1]
    """

    phases: Sequence[Sequence[Duration]] | None = None
    rates: Sequence[float] | None = None
    file: RatesFile | None = None
    stretch: bool = False
    peak: float | None = None
    interpolate: bool | None = None
    rate_column: str | None = None
    step_column: str | None = None

    def define(self, frame: Frame) -> Curve:
        self._check_one_source()
        stretch = check_bool("stretch", self.stretch)
        interpolate = check_bool("interpolate", self.interpolate or False)
        if self.phases is not None:
            if interpolate:
                raise InputError("interpolate", "joins the rows of a file or of rates, not phases")
            return self._phases_curve(frame.clock, stretch)

        rows = self._read_rows(frame)
        interpolate = interpolate or rows.is_sample
        rates = self._rescaled(rows.values)
        if rows.places is None and not interpolate:
            length = frame.clock.total if stretch else len(rates)
            return _evenly_spread_curve(rates, length)
        positions = _row_positions(rows, frame.clock, stretch, interpolate)
        if interpolate:
            notes = _missing_start(rows) + _missing_end(rows, positions[-1], frame.clock.total)
            return replace(_interpolated_curve(rates, positions), notes=notes)
        return _stepwise_curve(rates, positions)

    def _check_one_source(self) -> None:
        sources = {"phases": self.phases, "rates": self.rates, "file": self.file}
        keys_set = [key for key, value in sources.items() if value is not None]
        if len(keys_set) != 1:
            listed = " and ".join(keys_set) or "none"
            raise InputError("", f"set exactly one of phases, rates and file (found {listed})")
        for key, name in (("rate_column", self.rate_column), ("step_column", self.step_column)):
            if name is not None:
                check_type(key, name, str)
                if self.file is None:
                    raise InputError(key, "names a column of a file, and file is not set")

    def _read_rows(self, frame: Frame) -> Rates:
        """Return the rows of `file` or of `rates`, whichever is set."""
        if self.file is not None:
            return read_rates(
                self.file,
                by_epoch=frame.clock.counts_epochs,
                rate_column=self.rate_column,
                step_column=self.step_column,
                interpolate=self.interpolate,
                guesses_steps=frame.guesses_steps,
            )
        rates = check_list("rates", self.rates)
        return Rates([check_float(f"rates[{index}]", rate) for index, rate in enumerate(rates)])

    def _phases_curve(self, clock: Clock, stretch: bool) -> Curve:
        rates = []
        durations = []
        for index, phase in enumerate(check_list("phases", self.phases)):
            key = f"phases[{index}]"
            if not isinstance(phase, list | tuple) or len(phase) != 2:
                raise InputError(key, f"must be [rate, duration], such as [0.1,5ep], not {phase!r}")
            rate, duration = phase
            rates.append(check_float(key, rate))
            if clock.exact_steps(key, duration) == 0:
                raise InputError(key, "lasts no time: a phase is [rate, duration]")
            durations.append(duration)

        ends = [nearest_step(end) for end in clock.phase_ends("phases", durations, stretch)]
        changes = ends[:-1]  # the last rate holds past its end
        rates = self._rescaled(rates)
        return Curve(
            lambda k: rates[bisect_right(changes, k)],
            peak=max(rates),
            end=ends[-1],
            marks=tuple((k, f"phase {number}") for number, k in enumerate(changes, start=2)),
            absolute=True,
        )

    def _rescaled(self, rates: list[float]) -> list[float]:
        """Return the rates scaled so that the highest is `peak`, if that is set."""
        if self.peak is None:
            return rates
        peak = check_float("peak", self.peak)
        highest = max(rates)
        if highest == 0:
            raise InputError("peak", "can't rescale rates that are all zero")
        return [rate / highest * peak for rate in rates]


def _missing_start(rows: Rates) -> tuple[str, ...]:
    """Return a warning if a trainer's log begins too late to show whether it warmed up."""
    if not rows.is_sample or not rows.places or rows.places[0] <= 1:
        return ()
    note = (
        f"the log has no rate before update {rows.places[0]:,.0f}, so the first one holds until "
        "then. If that run warmed up, set warmup_steps"
    )
    if begins_midway(rows.places):
        note += ". If it was resumed, join its logs with a plus, as in EARLIER_LOG+THIS_LOG"
    return (note,)


def _missing_end(rows: Rates, last_position: float, total: int) -> tuple[str, ...]:
    """Return a warning if a trainer's log ends well before the run, with its rate still moving."""
    is_still_changing = len(set(rows.values[-2:])) > 1
    updates_held = total - 1 - last_position
    if not rows.is_sample or not is_still_changing or updates_held <= max(1, _NOTED_END * total):
        return ()
    note = (
        f"the log has no rate after update {last_position:,.0f}, so the last one holds from there, "
        "although it was still changing. To fit the log to this run, set stretch=true"
    )
    return (note,)


def _row_positions(rows: Rates, clock: Clock, stretch: bool, interpolate: bool) -> list[float]:
    """Return the unrounded update at which each row's rate is reached.

    Take rows at steps 0 and 100, stretched over a run of 8 updates. If the rates hold, each gets
    half of the run, so they are at 0 and 4. If they are interpolated, they are at 0 and 7.
    """
    places = rows.places or range(len(rows.values))
    span = places[-1]  # what `stretch` fits to the run, in the rows' own unit
    if not interpolate and len(places) >= 2:
        span = 2 * places[-1] - places[-2]  # the last rate lasts as long as the one before it
    span = span or 1

    if stretch:
        # A line ends on the last update, where a rate that holds ends after it.
        length = clock.total - 1 if interpolate else clock.total
        updates_per_place = length / span
    elif rows.in_epochs:
        updates_per_place = clock.epoch_length("file")
    else:
        updates_per_place = 1

    if rows.in_epochs and clock.batch_schedule:
        # The epochs differ in length, so each row is converted by itself.
        epochs_per_place = clock.length_in("ep") / Fraction(span) if stretch else 1
        epochs = [Fraction(place) * epochs_per_place for place in places]
        return [float(clock.steps_to_read("file", epoch, "ep")) for epoch in epochs]
    return [place * updates_per_place for place in places]


def _evenly_spread_curve(rates: list[float], length: int) -> Curve:
    """Return a curve in which the rates share `length` updates equally."""
    count = len(rates)
    return Curve(
        lambda k: rates[min(k * count // length, count - 1)],
        peak=max(rates),
        end=length,
        absolute=True,
    )


def _stepwise_curve(rates: list[float], positions: list[float]) -> Curve:
    """Return a curve in which each rate holds from its position until the next one."""
    starts = [math.floor(position + 0.5) for position in positions]

    def at(k: int) -> float:
        row = bisect_right(starts, k) - 1
        return rates[max(row, 0)]

    return Curve(at, peak=max(rates), end=starts[-1], marks=_row_marks(starts), absolute=True)


def _interpolated_curve(rates: list[float], positions: list[float]) -> Curve:
    """Return a curve that joins the rates by straight lines, and is flat outside them."""
    last_row = len(rates) - 1

    def at(k: int) -> float:
        row = bisect_right(positions, k) - 1
        if row < 0:
            return rates[0]
        if row == last_row:
            return rates[last_row]
        share = (k - positions[row]) / (positions[row + 1] - positions[row])
        return rates[row] * (1 - share) + rates[row + 1] * share

    # A row may lie between two updates, and then no update has quite its rate.
    peak = max(at(round(position)) for position in positions)
    end = math.ceil(positions[-1])
    return Curve(at, peak=peak, end=end, marks=_row_marks(positions), absolute=True)


def _row_marks(positions: Sequence[float]) -> tuple[tuple[int, str], ...]:
    if len(positions) > _MAX_MARKED_ROWS:
        return ()
    later_rows = enumerate(positions[1:], start=2)
    return tuple((math.ceil(position), f"row {number}") for number, position in later_rows)
