"""Place a log's losses and rates at their updates, whether it counts steps or epochs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

from harness.advice.forecast.log_options import LogOptions
from harness.logs import columns, lightning, names
from harness.logs.numbers import parse_column
from harness.logs.series import Series, is_consecutive, read_series, shifted
from harness.logs.table import Column, Log

# The losses' steps may count epochs, if the rates' steps go this many times as far.
_MIN_UPDATES_IN_EPOCH = 3


def counter_for(log: Log, column: Column, options: LogOptions) -> Column:
    """Return the column of steps or epochs, if those can be made updates."""
    choice = options.step_choice
    counter = columns.counter_of(log, column, choice)
    if counter is None:
        columns.refuse_missing(log, "step", choice)
    if names.is_epoch(counter.name) and options.steps_per_epoch is None:
        raise ValueError(
            "counts epochs, and a forecast counts updates. Give the updates in an epoch with "
            f"--steps-per-epoch N. Or if one of {columns.list_names(log)} counts updates, name it "
            f"with {columns.likely_choice(log, 'step', choice)}"
        )
    return counter


def read_rates(
    log: Log, column: Column, losses: Series, losses_by_epoch: bool, options: LogOptions
) -> Series:
    """Return the rates by update. `losses` still have the steps that their log gave them."""
    counter = counter_for(log, column, options)
    rates = _without_blanks(read_series(log, column, counter, any_number=True), column.name)
    if names.is_epoch(counter.name) or (losses_by_epoch and not _goes_much_further(rates, losses)):
        logged_at = [*rates.at, losses.at[0]] if losses_by_epoch else rates.at
        return _through_epochs(rates, first_epoch_of(log, counter, logged_at), options)
    if lightning.is_monitored_rate(log, column, counter) and lightning.is_set_by_epoch(rates):
        return _held_between_rows(rates)
    return rates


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


def counts_epochs(
    log: Log, column: Column, counter: Column, losses: Series, options: LogOptions
) -> bool:
    """Return whether the losses' counter counts epochs.

    Scripts often give TensorBoard the epoch as its step. That shows as a loss at every step, in a
    row that has no epoch of its own, and the user confirms it by giving the length of an epoch.
    Losses at every fifth step could count either, so there the user must say which.
    """
    evident_unit = _evident_unit(log, column, counter)
    if evident_unit and options.step_unit not in (None, evident_unit):
        raise ValueError(f"its {counter.name} counts {evident_unit}. Leave out --step-unit")
    unit = evident_unit or options.step_unit
    if unit:
        return unit == "epochs"
    if options.steps_per_epoch is None:
        return False
    if is_consecutive(losses.at):
        return True
    raise ValueError(
        f"its losses, at steps {losses.at[0]:,.0f} to {losses.at[-1]:,.0f}, may count updates or "
        "epochs. Say which, with --step-unit updates or --step-unit epochs"
    )


def _evident_unit(log: Log, column: Column, counter: Column) -> str | None:
    """Return what a column's counter counts, if the log itself shows that."""
    if names.is_epoch(counter.name):
        return "epochs"
    is_of_known_trainer = column.shift is not None
    epochs = columns.epoch_column(log)
    has_epochs_beside = epochs is not None and not set(epochs.rows).isdisjoint(column.rows)
    if is_of_known_trainer or has_epochs_beside:
        return "updates"
    return None


def refuse_if_losses_end_early(
    log: Log, column: Column, counter: Column, losses: Series, rates: Series, options: LogOptions
) -> None:
    """Refuse losses that were taken to count updates, if the rates' steps go much further."""
    is_settled = options.step_unit or _evident_unit(log, column, counter)
    if not is_settled and _goes_much_further(rates, losses):
        raise ValueError(
            f"its losses end at step {losses.at[-1]:,.0f} and its rates at {rates.at[-1]:,.0f}. If "
            "the losses count epochs, add --step-unit epochs --steps-per-epoch N. If they do end "
            "that early, add --step-unit updates"
        )


def _goes_much_further(rates: Series, losses: Series) -> bool:
    return rates.at[-1] > _MIN_UPDATES_IN_EPOCH * (losses.at[-1] + 1)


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
