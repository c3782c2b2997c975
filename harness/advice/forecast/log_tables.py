"""Read other trainers' logs into a table of losses and rates for each run in them.

`harness.logs` reads the files. Here the columns are chosen, and their steps are made updates.
"""

from __future__ import annotations

import logging
import math
import shlex
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from harness.advice.forecast.loss_columns import Split, choose_loss, has_loss, split_of
from harness.errors import InputError
from harness.logs import columns, lightning, names, resumed
from harness.logs.columns import Choice
from harness.logs.locate import NO_LOGS, LogFiles, find_logs
from harness.logs.numbers import parse_column
from harness.logs.reading import read_log, refusing
from harness.logs.series import Series, is_consecutive, read_series, shifted
from harness.logs.table import Column, Log

logger = logging.getLogger(__name__)

# Losses at steps 1, 2, 3 count epochs, if the rates' steps go this many times as far.
_MIN_UPDATES_IN_EPOCH = 3


@dataclass(frozen=True)
class LogOptions:
    """What the user says of the logs. Each is the flag of that name."""

    metric: str | None = None
    step_column: str | None = None
    rate_column: str | None = None
    steps_per_epoch: int | None = None

    @property
    def step_choice(self) -> Choice:
        """The choice of the column of steps."""
        return Choice("--step-column", self.step_column)

    @property
    def rate_choice(self) -> Choice:
        """The choice of the column of rates."""
        return Choice("--rate-column", self.rate_column)


@dataclass(frozen=True)
class LogTable:
    """What a log says of one run. Losses and rates each have updates of their own, with gaps."""

    name: str
    origin: str
    """The file, with the run's name if the file gives one, for messages."""
    metric: str
    split: Split
    losses: Series
    rates: Series | None
    """None if the log has no rates, and the user has stated schedules."""
    steps_per_epoch: int | None


def read_tables(source: str, options: LogOptions, may_lack_rates: bool) -> list[LogTable]:
    """Read a log, a folder of logs, or logs joined by a plus, into a table for each run.

    Those are `LOSS+RATES`, or the logs of a resumed run in their order.
    """
    first_path, *other_paths = split_source(source)
    loss_logs = _read_logs(first_path, options)
    rate_log = None
    if other_paths:
        others = [_only_log(_read_logs(path, options), path) for path in other_paths]
        if len(others) > 1 or _is_resumed(loss_logs[0], others[0], options):
            loss_logs = [_join([_only_log(loss_logs, first_path), *others], options)]
        else:
            rate_log = others[0]

    tables = []
    for loss_log in _with_losses(loss_logs, options):
        runs = _runs_with_losses(loss_log.log, options)
        for run in runs:
            rates = rate_log.of_run(run, is_only_run=len(runs) == 1) if rate_log else None
            tables.append(_read_table(loss_log.of_run(run), rates, options, may_lack_rates))
    return tables


def split_source(source: str) -> list[Path]:
    """Return the paths that a source joins with a plus. Most have only one."""
    paths = _existing_paths(source)
    if not paths:
        raise InputError(source, "is not a run, a sweep, a log, or two logs as LOSS.csv+RATES.csv")
    return paths


def _existing_paths(source: str) -> list[Path]:
    # A file's own name may hold a plus, so try the whole text first, and then each plus in turn.
    whole = Path(source).expanduser()
    if source and whole.exists():
        return [whole]
    for index, character in enumerate(source):
        if character != "+" or index == 0:
            continue
        first = Path(source[:index]).expanduser()
        others = _existing_paths(source[index + 1 :]) if first.exists() else []
        if others:
            return [first, *others]
    return []


@dataclass(frozen=True)
class _RunLog:
    """A log, with where it was read from."""

    log: Log
    path: Path
    run: str = ""
    """The run's name, if the log's columns give one."""

    @property
    def origin(self) -> str:
        return f"{self.path} ({self.run})" if self.run else str(self.path)

    def of_run(self, run: str, is_only_run: bool = False) -> _RunLog:
        """Leave out the columns of other runs. If there is only one, its name need not match."""
        run_names = {names.run_of(column.name) for column in self.log.columns} - {""}
        if is_only_run and len(run_names) <= 1:
            return self
        kept = [column for column in self.log.columns if names.run_of(column.name) in ("", run)]
        return _RunLog(replace(self.log, columns=kept), self.path, run)


def _read_logs(path: Path, options: LogOptions) -> list[_RunLog]:
    with refusing(path):
        all_files = find_logs(path)
    if not all_files:
        raise InputError(path, f"holds no runs, and {NO_LOGS}")
    return [_read_one_log(log_files, options) for log_files in all_files]


def _read_one_log(log_files: LogFiles, options: LogOptions) -> _RunLog:
    named_columns = [name for name in (options.step_column, options.rate_column) if name]
    with refusing(log_files.path):
        return _RunLog(read_log(log_files, named_columns), log_files.path)


def _only_log(logs: list[_RunLog], path: Path) -> _RunLog:
    if len(logs) > 1:
        raise InputError(path, "holds the logs of several runs. Name one of them")
    return logs[0]


def _is_resumed(earlier: _RunLog, later: _RunLog, options: LogOptions) -> bool:
    """Return whether the later log goes on with the earlier one's column, from the run's middle."""
    earlier_column = _leading_column(earlier.log, options)
    later_column = _leading_column(later.log, options)
    if not earlier_column or not later_column or earlier_column.name != later_column.name:
        return False
    return resumed.begins_midway(_logged_steps(later, options))


def _join(pieces: list[_RunLog], options: LogOptions) -> _RunLog:
    """Join the logs of a resumed run, which are in their order."""
    for earlier, later in pairwise(pieces):
        with refusing(later.origin):
            if later.log.format != earlier.log.format:
                raise ValueError(f"is in another format than {earlier.origin}")
            resumed.check_follows(_logged_steps(earlier, options), _logged_steps(later, options))
    return replace(pieces[-1], log=resumed.joined([piece.log for piece in pieces]))


def _leading_column(log: Log, options: LogOptions) -> Column | None:
    """Return the column that shows how far a log goes: its rates, or else its losses."""
    candidates = columns.rate_columns(log, options.rate_choice)
    if not candidates and options.metric:
        candidates = columns.named(log, options.metric)
    candidates = candidates or columns.matching(log, names.is_loss)
    # TensorBoard calls the losses and the rates alike, so that name does not show a resumed run.
    candidates = [column for column in candidates if not names.is_unnamed(column.name)]
    return candidates[0] if candidates else None


def _logged_steps(run_log: _RunLog, options: LogOptions) -> list[float]:
    log = run_log.log
    with refusing(run_log.origin):
        column = _leading_column(log, options)
        if column is None:
            columns.refuse_missing(log, "lr", options.rate_choice)
        return read_series(log, column, _counter(log, column, options), any_number=True).at


def _with_losses(logs: list[_RunLog], options: LogOptions) -> list[_RunLog]:
    """Leave out a folder's runs that ended before they logged a loss, unless all did."""
    usable = [run_log for run_log in logs if has_loss(run_log.log, options.metric)]
    if not usable:
        return logs
    for run_log in logs:
        if run_log not in usable:
            logger.warning("%s is left out: it has no %s", run_log.path, options.metric or "loss")
    return usable


def _runs_with_losses(log: Log, options: LogOptions) -> list[str]:
    """Return the names of the runs that lie side by side in a log. Most have one, called ""."""
    losses = columns.matching(log, names.is_loss)
    if options.metric:
        losses = columns.named(log, options.metric) or losses
    return list(dict.fromkeys(names.run_of(column.name) for column in losses)) or [""]


def _read_table(
    loss_log: _RunLog, rate_log: _RunLog | None, options: LogOptions, may_lack_rates: bool
) -> LogTable:
    with refusing(loss_log.origin):
        loss_column = choose_loss(loss_log.log, options.metric, loss_log.path)
        loss_counter = _counter(loss_log.log, loss_column, options)
        # A NaN is let through, since it may show that the run diverged.
        losses = read_series(loss_log.log, loss_column, loss_counter, any_number=True)
        losses_by_epoch = _counts_epochs(loss_log.log, loss_column, loss_counter, losses, options)
        loss_updates = losses
        if losses_by_epoch:
            loss_updates = _at_ends_of_epochs(
                losses, _first_epoch(loss_log.log, loss_counter), options
            )

    source = rate_log or loss_log
    with refusing(source.origin):
        rate_column = _choose_rates(source, options, rate_log is not None, may_lack_rates)
        rates = None
        if rate_column:
            rates = _read_rates(source.log, rate_column, losses, losses_by_epoch, options)

    return LogTable(
        name=loss_log.run or _short_name(loss_log.path),
        origin=loss_log.origin,
        metric="loss"
        if names.is_unnamed(loss_column.name)
        else names.without_run(loss_column.name),
        split=split_of(loss_log.log, loss_column, loss_log.path),
        losses=loss_updates,
        rates=rates,
        steps_per_epoch=options.steps_per_epoch or _logged_epoch_length(loss_log.log),
    )


def _short_name(path: Path) -> str:
    return str(path) if path.is_dir() else path.stem


def _counter(log: Log, column: Column, options: LogOptions) -> Column:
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


def _choose_rates(
    source: _RunLog, options: LogOptions, is_rates_file: bool, may_lack_rates: bool
) -> Column | None:
    log = source.log
    candidates = columns.rate_columns(log, options.rate_choice)
    if not candidates and options.rate_column is None:
        if is_rates_file:
            candidates = columns.matching(log, names.is_unnamed)
        elif may_lack_rates:
            return None
        else:
            joined = shlex.quote(f"{source.path}+RATES.csv")
            advice = (
                f". Has it no rates? Join it with the rates' file, as {joined}, or state its "
                "schedule, as in --schedule 'scheduler=cosine optimizer.lr=1e-3'"
            )
            columns.refuse_missing(log, "lr", options.rate_choice, advice)
    return columns.only(log, candidates, "lr", options.rate_choice)


def _read_rates(
    log: Log, column: Column, losses: Series, losses_by_epoch: bool, options: LogOptions
) -> Series:
    """Return the rates by update. `losses` still have the steps that their log gave them."""
    counter = _counter(log, column, options)
    rates = _without_blanks(read_series(log, column, counter, any_number=True), column.name)
    goes_much_further = rates.at[-1] > _MIN_UPDATES_IN_EPOCH * (losses.at[-1] + 1)
    if names.is_epoch(counter.name) or (losses_by_epoch and not goes_much_further):
        return _through_epochs(rates, _first_epoch(log, counter), options)
    if goes_much_further and not losses_by_epoch and is_consecutive(losses.at):
        raise ValueError(
            f"its losses end at step {losses.at[-1]:,.0f} and its rates at {rates.at[-1]:,.0f}. If "
            "the losses count epochs, give the updates in an epoch with --steps-per-epoch N"
        )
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


def _counts_epochs(
    log: Log, column: Column, counter: Column, losses: Series, options: LogOptions
) -> bool:
    """Return whether the losses' counter counts epochs.

    Scripts often give TensorBoard the epoch as its step. That shows as a loss at every step, in a
    row that has no epoch of its own, and the user confirms it by giving the length of an epoch.
    """
    if names.is_epoch(counter.name):
        return True
    if options.steps_per_epoch is None or not is_consecutive(losses.at):
        return False
    epochs = columns.epoch_column(log)
    return epochs is None or set(epochs.rows).isdisjoint(column.rows)


def _first_epoch(log: Log, counter: Column) -> int | None:
    """Return the first epoch's number, 0 or 1. None if the counter gives the share that is done."""
    epochs = parse_column(log, counter)
    if any(epoch % 1 for epoch in epochs):
        return None
    return 0 if min(epochs) == 0 else 1


def _at_ends_of_epochs(series: Series, first_epoch: int | None, options: LogOptions) -> Series:
    """Put each value at the last update of its epoch."""
    length = options.steps_per_epoch
    assert length is not None
    epochs_ahead = 1 if first_epoch == 0 else 0
    updates_done: list[float] = [round((epoch + epochs_ahead) * length) for epoch in series.at]
    return shifted(Series(updates_done, series.values), -1)


def _through_epochs(rates: Series, first_epoch: int | None, options: LogOptions) -> Series:
    """Hold each rate from the first update of its epoch to the last."""
    at_ends = _at_ends_of_epochs(rates, first_epoch, options)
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


def _logged_epoch_length(log: Log) -> int | None:
    """Return about how many updates an epoch has, if the log went past its first."""
    epochs = columns.epoch_column(log)
    steps = columns.step_column(log)
    if epochs is None or steps is None or len(set(epochs.cells)) < 2:
        return None
    with suppress(ValueError):  # the epochs only serve a doubt, so odd ones cost no forecast
        series = read_series(log, epochs, steps)
        epochs_done = series.values[-1] + (_first_epoch(log, epochs) == 0)
        if epochs_done > 1:
            return round((series.at[-1] + 1) / epochs_done) or None
    return None
