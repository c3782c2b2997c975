"""Tell whether a log's steps count updates or epochs, and ask where the log leaves that open.

Scripts often give TensorBoard the epoch as its step, for the losses, the rates or both.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from harness.advice.forecast.log_options import LogOptions
from harness.logs import columns, names
from harness.logs.numbers import parse_column, parse_steps
from harness.logs.series import Series, is_consecutive
from harness.logs.table import Column, Log

# Steps may count epochs, if other steps of the same run go this many times as far.
_MIN_UPDATES_IN_EPOCH = 3


class Logged(NamedTuple):
    """A column of losses or rates, with the steps or epochs that its log gave it."""

    log: Log
    column: Column
    counter: Column
    series: Series

    @property
    def certain_unit(self) -> str | None:
        """What the counter counts, if its name or the trainer that wrote it tells."""
        if names.is_epoch(self.counter.name):
            return "epochs"
        if self.column.shift is not None:
            return "updates"
        return None


def losses_count_epochs(losses: Logged, rates: Logged | None, options: LogOptions) -> bool:
    """Return whether the losses' counter counts epochs, or refuse if that is in doubt.

    A loss at every step is taken for one an epoch, if the user has given an epoch's length.
    """
    certain_unit = losses.certain_unit
    if certain_unit and options.step_unit not in (None, certain_unit):
        raise ValueError(f"its {losses.counter.name} counts {certain_unit}. Leave out --step-unit")
    unit = certain_unit or options.step_unit
    if unit:
        return unit == "epochs"

    steps = losses.series.at
    offsets = _steps_minus_epochs(losses)
    has_other_epochs_beside = len(set(offsets)) > 1
    if options.steps_per_epoch is not None and not has_other_epochs_beside:
        if is_consecutive(steps):
            return True
        raise ValueError(
            f"its losses, at steps {steps[0]:,.0f} to {steps[-1]:,.0f}, may count updates or "
            "epochs. Say which, with --step-unit updates or --step-unit epochs"
        )

    if len(offsets) > 1 and not has_other_epochs_beside:
        raise ValueError(
            f"its {losses.counter.name} goes up with its epoch. Give the updates in an epoch with "
            "--steps-per-epoch N"
        )

    last_step = max(parse_steps(losses.log, losses.counter))
    if rates:
        last_step = max(last_step, rates.series.at[-1])
    if _goes_much_further(last_step, steps[-1]):
        raise ValueError(
            f"its losses end at step {steps[-1]:,.0f}, and its other rows at {last_step:,.0f}. If "
            "the losses count epochs, add --step-unit epochs --steps-per-epoch N. If they do end "
            "that early, add --step-unit updates"
        )
    return False


def rates_count_epochs(
    rates: Logged, losses: Logged, losses_by_epoch: bool, options: LogOptions
) -> bool:
    """Return whether the rates' counter counts epochs, which shows in how far it goes."""
    if rates.certain_unit:
        return rates.certain_unit == "epochs"
    steps, values = rates.series
    last_loss_step = losses.series.at[-1]
    if losses_by_epoch:
        return not _goes_much_further(steps[-1], last_loss_step)
    if not (is_consecutive(steps) and _goes_much_further(last_loss_step, steps[-1])):
        return False

    # As epochs, the rates must reach the last loss. A run may have gone on for a while after it.
    updates = len(steps) * (options.steps_per_epoch or 0)
    if last_loss_step <= updates <= 2 * (last_loss_step + 1):
        return True
    if values[-1] < max(values):  # so these are more than a warmup
        raise ValueError(
            f"its rates end at step {steps[-1]:,.0f}, and its losses go on to "
            f"{last_loss_step:,.0f}. If the rates count epochs, add --step-unit updates and the "
            "right --steps-per-epoch N"
        )
    return False


def logged_epochs(log: Log) -> Sequence[float]:
    """Return the numbers in a log's column of epochs, if it has one."""
    epochs = columns.epoch_column(log)
    with suppress(ValueError):  # such as `3/10`
        if epochs:
            return parse_column(log, epochs)
    return []


def _steps_minus_epochs(losses: Logged) -> list[float]:
    """Return that difference in each loss's row that has both. It is constant for a mere copy."""
    epochs = columns.epoch_column(losses.log)
    if epochs is None:
        return []
    epoch_of = dict(zip(epochs.rows, logged_epochs(losses.log), strict=False))
    step_of = dict(zip(losses.counter.rows, parse_steps(losses.log, losses.counter), strict=True))
    return [step_of[row] - epoch_of[row] for row in losses.column.rows if row in epoch_of]


def _goes_much_further(step: float, other_step: float) -> bool:
    return step > _MIN_UPDATES_IN_EPOCH * (other_step + 1)
