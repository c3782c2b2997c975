"""Place a log's losses and rates at their updates, whether it counts steps or epochs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

from harness.advice.forecast.log_options import LogOptions
from harness.advice.forecast.log_units import Logged
from harness.logs import columns, lightning, names
from harness.logs.numbers import parse_column
from harness.logs.series import Series, read_series, shifted
from harness.logs.table import Column, Log


def counter_for(log: Log, column: Column, options: LogOptions) -> Column:
    """Return the column of steps or epochs, if those can be made updates."""
    choice = options.step_choice
    counter = columns.counter_of(log, column, choice)
    if counter is None:
        columns.refuse_missing(log, "step", choice)
    if names.is_epoch(counter.name) and options.steps_per_epoch is None:
        advice = "Give the updates in an epoch with --steps-per-epoch N"
        if columns.step_column(log) is None:  # otherwise these rows have no step
            advice += (
                f". Or if one of {columns.list_names(log)} counts updates, name it with "
                f"{columns.likely_choice(log, 'step', choice)}"
            )
        raise ValueError(f"counts epochs, and a forecast counts updates. {advice}")
    return counter


def read_logged(log: Log, column: Column, options: LogOptions) -> Logged:
    """Return a column's values at the steps or epochs that the log gives them."""
    counter = counter_for(log, column, options)
    # A NaN is let through, since in a loss it may show that the run diverged.
    return Logged(log, column, counter, read_series(log, column, counter, any_number=True))


def read_logged_rates(log: Log, column: Column, options: LogOptions) -> Logged:
    """As `read_logged`, but without the rows that have no rate."""
    rates = read_logged(log, column, options)
    return rates._replace(series=_without_blanks(rates.series, column.name))


def place_losses(losses: Logged, epochs_elsewhere: Sequence[float], options: LogOptions) -> Series:
    """Return by update the losses that count epochs. Other rows may show how epochs are counted."""
    logged_at = losses.series.at
    others_count_from_zero = 0 in epochs_elsewhere and not any(e % 1 for e in epochs_elsewhere)
    # A loss past the other rows' last epoch shows that it counts from 1, whatever they do.
    if others_count_from_zero and logged_at[-1] <= max(epochs_elsewhere):
        logged_at = [0, *logged_at]
    first_epoch = first_epoch_of(losses.log, losses.counter, logged_at)
    return at_ends_of_epochs(losses.series, first_epoch, options)


def place_rates_by_epoch(rates: Logged, losses_at: Sequence[float], options: LogOptions) -> Series:
    """Return by update the rates that count epochs. `losses_at` has the losses' epochs, if any."""
    epochs, values = rates.series
    longest_gap = max((after - before for before, after in pairwise(epochs)), default=1)
    is_still_changing = len(set(values[-2:])) > 1
    if losses_at and is_still_changing and losses_at[-1] > epochs[-1] + longest_gap:
        raise ValueError(
            f"its rates end at epoch {epochs[-1]:,.0f}, and its losses go on to "
            f"{losses_at[-1]:,.0f}"
        )
    first_epoch = first_epoch_of(rates.log, rates.counter, [*epochs, *losses_at[:1]])
    return _through_epochs(rates.series, first_epoch, options)


def place_rates_by_update(rates: Logged) -> Series:
    """Return the rates that count updates, held between rows if Lightning set them by epoch."""
    is_monitored = lightning.is_monitored_rate(rates.log, rates.column, rates.counter)
    if is_monitored and lightning.is_set_by_epoch(rates.series):
        return _held_between_rows(rates.series)
    return rates.series


def _held_between_rows(rates: Series) -> Series:
    """Hold each rate until the update before the next row."""
    held = Series(rates.at[:1], rates.values[:1])
    for at, rate in zip(rates.at[1:], rates.values[1:], strict=True):
        if at - 1 > held.at[-1]:
            held.at.append(at - 1)
            held.values.append(held.values[-1])
        held.at.append(at)
        held.values.append(rate)
    return held


def _without_blanks(rates: Series, name: str) -> Series:
    """Leave out the rows whose rate is NaN, as NumPy writes an empty cell."""
    filled = Series([], [])
    for at, rate in zip(rates.at, rates.values, strict=True):
        if rate < 0 or rate == math.inf:
            raise ValueError(
                f"{name} is {rate} at step {at:g}, but must be finite and not negative"
            )
        if not math.isnan(rate):
            filled.at.append(at)
            filled.values.append(rate)
    if not filled.at:
        raise ValueError(f"has no rows with a value for {name}")
    return filled


def first_epoch_of(log: Log, counter: Column, logged_at: Sequence[float]) -> int | None:
    """Return the first epoch's number, 0 or 1. None if the counter gives the share that is done.

    A column of steps may count updates in other rows. So there only `logged_at` is looked at, which
    has the steps that are known to be epochs.
    """
    epochs = parse_column(log, counter) if names.is_epoch(counter.name) else logged_at
    if any(epoch % 1 for epoch in epochs):
        return None
    distinct = sorted(set(epochs))
    # Rows for epochs 4, 9 and 14 were written after every fifth epoch, counted from 0.
    gaps = [after - before for before, after in pairwise(distinct[:3])]
    is_each_one_short = gaps == [distinct[0] + 1] * 2
    return 0 if distinct[0] == 0 or is_each_one_short else 1


def at_ends_of_epochs(series: Series, first_epoch: int | None, options: LogOptions) -> Series:
    """Put each value at the last update of its epoch."""
    length = options.steps_per_epoch
    assert length is not None
    epochs_ahead = 1 if first_epoch == 0 else 0
    updates_done: list[float] = [round((epoch + epochs_ahead) * length) for epoch in series.at]
    return shifted(Series(updates_done, series.values), -1)


def _through_epochs(rates: Series, first_epoch: int | None, options: LogOptions) -> Series:
    """Hold each rate from the first update of its epoch to the last."""
    at_ends = at_ends_of_epochs(rates, first_epoch, options)
    if first_epoch is None:
        return at_ends
    length = options.steps_per_epoch
    assert length is not None
    held = Series([], [])
    for last_update, rate in zip(at_ends.at, at_ends.values, strict=True):
        for update in sorted({last_update - length + 1, last_update}):
            held.at.append(update)
            held.values.append(rate)
    return held


def logged_epoch_length(log: Log) -> int | None:
    """Return how many updates an epoch has, as nearly as the rows show, if there were several."""
    epochs = columns.epoch_column(log)
    steps = columns.step_column(log)
    if epochs is None or steps is None or len(set(epochs.cells)) < 2:
        return None
    try:
        series = read_series(log, epochs, steps)
        first_epoch = first_epoch_of(log, epochs, series.values)
    except ValueError:  # a forecast can do without this length
        return None

    is_trainers = epochs.shift is not None  # it logs the share that is done, even if that is whole
    if first_epoch is None or is_trainers:
        epochs_done = series.values[-1]
        return round((series.at[-1] + 1) / epochs_done) if epochs_done > 1 else None

    last_step_of = dict(zip(series.values, series.at, strict=True))
    if last_step_of.get(0) == 0 and series.values[-1] > 0:  # each row is at an epoch's start
        return round(series.at[-1] / series.values[-1]) or None

    # The log may end in the middle of an epoch, and then the epoch before shows the length.
    lengths = []
    for epoch in sorted(last_step_of)[-2:]:
        epochs_begun = epoch - first_epoch + 1
        # Rounding up gives the same length whether the steps count from 0 or from 1.
        lengths.append(math.ceil(last_step_of[epoch] / epochs_begun))
    return max(lengths) or None
