"""Read the logs that one source of a forecast names, and join those of a resumed run."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from harness.advice.forecast.log_options import LogOptions
from harness.advice.forecast.log_updates import counter_for
from harness.advice.forecast.loss_columns import has_loss
from harness.errors import InputError
from harness.logs import columns, names, resumed
from harness.logs.locate import NO_LOGS, LogFiles, find_logs, joined_paths
from harness.logs.reading import read_log, refusing
from harness.logs.series import read_series
from harness.logs.table import Column, Log

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunLog:
    """A log, with where it was read from."""

    log: Log
    path: Path
    run: str = ""
    """The run's name, if the log's columns give one."""

    @property
    def origin(self) -> str:
        return f"{self.path} ({self.run})" if self.run else str(self.path)

    def of_run(self, run: str, is_only_run: bool = False) -> RunLog:
        """Leave out the columns of other runs. If there is only one, its name need not match."""
        run_names = {names.run_of(column.name) for column in self.log.columns} - {""}
        if is_only_run and len(run_names) <= 1:
            return self
        kept = [column for column in self.log.columns if names.run_of(column.name) in ("", run)]
        return RunLog(replace(self.log, columns=kept), self.path, run)


def read_source(source: str, options: LogOptions) -> tuple[list[RunLog], RunLog | None]:
    """Return the logs that have losses, and the log of their rates if that is another file.

    A source is a log, a folder of logs, or logs joined by a plus. Those are `LOSS+RATES`, or the
    logs of a resumed run in their order.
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
    return _with_losses(loss_logs, options), rate_log


def split_source(source: str) -> list[Path]:
    """Return the paths that a source joins with a plus. Most have only one."""
    paths = joined_paths(source)
    if not paths:
        raise InputError(source, "is not a run, a sweep, a log, or two logs as LOSS.csv+RATES.csv")
    return paths


def _read_logs(path: Path, options: LogOptions) -> list[RunLog]:
    with refusing(path):
        all_files = find_logs(path)
    if not all_files:
        raise InputError(path, f"holds no runs, and {NO_LOGS}")
    return [_read_one_log(log_files, options) for log_files in all_files]


def _read_one_log(log_files: LogFiles, options: LogOptions) -> RunLog:
    named_columns = [name for name in (options.step_column, options.rate_column) if name]
    with refusing(log_files.path):
        return RunLog(read_log(log_files, named_columns), log_files.path)


def _only_log(logs: list[RunLog], path: Path) -> RunLog:
    if len(logs) > 1:
        raise InputError(path, "holds the logs of several runs. Name one of them")
    return logs[0]


def _is_resumed(earlier: RunLog, later: RunLog, options: LogOptions) -> bool:
    """Return whether the later log goes on with the earlier one's column, from the run's middle."""
    earlier_column = _leading_column(earlier.log, options)
    later_column = _leading_column(later.log, options)
    if not earlier_column or not later_column or earlier_column.name != later_column.name:
        return False
    with refusing(later.origin):
        return resumed.begins_midway(_logged_steps(later.log, options))


def _join(pieces: list[RunLog], options: LogOptions) -> RunLog:
    """Join the logs of a resumed run, which are in their order."""
    named_logs = [(piece.origin, piece.log) for piece in pieces]
    log = resumed.join(named_logs, partial(_logged_steps, options=options))
    return replace(pieces[-1], log=log)


def _leading_column(log: Log, options: LogOptions) -> Column | None:
    """Return the column that shows how far a log goes: its rates, or else its losses."""
    candidates = columns.rate_columns(log, options.rate_choice)
    if not candidates and options.metric:
        candidates = columns.named(log, options.metric)
    candidates = candidates or columns.matching(log, names.is_loss)
    # TensorBoard calls the losses and the rates alike, so that name does not show a resumed run.
    candidates = [column for column in candidates if not names.is_unnamed(column.name)]
    return candidates[0] if candidates else None


def _logged_steps(log: Log, options: LogOptions) -> list[float]:
    column = _leading_column(log, options)
    if column is None:
        columns.refuse_missing(log, "lr", options.rate_choice)
    return read_series(log, column, counter_for(log, column, options), any_number=True).at


def _with_losses(logs: list[RunLog], options: LogOptions) -> list[RunLog]:
    """Leave out a folder's runs that ended before they logged a loss, unless all did."""
    usable = [run_log for run_log in logs if has_loss(run_log.log, options.metric)]
    if not usable:
        return logs
    for run_log in logs:
        if run_log not in usable:
            logger.warning("%s is left out: it has no %s", run_log.path, options.metric or "loss")
    return usable
