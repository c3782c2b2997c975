"""Read the rates in a table or in a trainer's log, and write a table of them.

A file's *counter* is the column of steps or epochs that says where each rate belongs. The helpers
here raise ValueError with a cause, which `refusing` turns into a refusal that names the file.
"""

from __future__ import annotations

import csv
import hashlib
import math
import os
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import NamedTuple

from harness.errors import InputError, join_names
from harness.logs import columns, lightning, names, resumed
from harness.logs.columns import Choice
from harness.logs.locate import NO_LOGS, LogFiles, find_logs, joined_paths
from harness.logs.numbers import parse_column, parse_steps
from harness.logs.reading import read_log, refusing
from harness.logs.series import Series, is_consecutive, read_series
from harness.logs.table import Column, Log
from harness.logs.warmup import with_whole_warmup
from harness.system.files import atomic_write

RatesFile = str | Path | Sequence[str | Path]
"""A file or a log's folder, or those of a resumed run: in a list, or joined by a plus."""


class Rates(NamedTuple):
    """The rates in a file, and where in a run each one belongs."""

    values: list[float]
    places: list[float] | None = None
    """The step or epoch of each, from 0. None if there is one for every interval."""
    counter: str = "step"
    """The name of the column that gave the places."""
    in_epochs: bool = False
    """Whether the places count epochs."""
    is_sample: bool = False
    """Whether a trainer logged them now and then, so that the others lie on lines between them."""


def read_rates(
    file: RatesFile,
    by_epoch: bool = False,
    *,
    rate_column: str | None = None,
    step_column: str | None = None,
    interpolate: bool | None = None,
    guesses_steps: bool = False,
) -> Rates:
    """Read a rates file. `by_epoch` says that the schedule's interval is an epoch.

    The next three arguments are those of `Explicit`, and `guesses_steps` is that of `Log`.
    """
    rate_choice = Choice("scheduler.rate_column", rate_column)
    step_choice = Choice("scheduler.step_column", step_column)
    named_columns = [name for name in (rate_column, step_column) if name]
    paths = _paths_in(file)
    if not paths:
        raise InputError("file", "is an empty list")
    pieces = []
    for path in paths:
        with refusing(path, "file"):
            log = read_log(_only_log(path), named_columns, guesses_steps)
        pieces.append((str(path), log))
    if len(pieces) > 1:
        log = resumed.join(pieces, partial(_steps_of_rates, rate_choice, step_choice), "file")

    with refusing("+".join(map(str, paths)), "file"):
        rates = _find_rates(log, rate_choice)
        counter = _find_counter(log, rates, step_choice, by_epoch)
        falls_back_on_epochs = log.format != "csv" and not columns.step_column(log) and not by_epoch
        if counter is None or (falls_back_on_epochs and step_column is None):
            _refuse_unnamed_counter(log, step_choice)
        if counter is None:
            _refuse_gaps(log, rates, "has no rate, and no step says where the others belong")
            return Rates(parse_column(log, rates))
        if log.has_only(2):
            # A log of several things has gaps, but here a row with no rate would have no purpose.
            _refuse_gaps(log, rates, "has no rate")
        return _placed_rates(log, rates, counter, by_epoch, interpolate)


def write_rates(path: Path, rates: Iterable[float]) -> None:
    """Write a rates file with one row for each update."""
    with atomic_write(path) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(("step", "lr"))
        writer.writerows(enumerate(rates))


def rates_checksum(file: RatesFile) -> str | None:
    """Return a checksum of what a schedule reads from its `file`. None if some of it is missing."""
    digest = hashlib.sha256()
    for path in _paths_in(file):
        if not path.is_file() and not path.is_dir():
            return None
        with refusing(path, "scheduler.file"):
            logs = find_logs(path)
            if len(logs) == 1:
                for log_file in logs[0].files:
                    digest.update(log_file.read_bytes())
            else:  # `read_rates` refuses such a folder, but a user's schedule may read any of it
                digest.update(_folder_digest(path))
    return digest.hexdigest()[:8]


def _folder_digest(folder: Path) -> bytes:
    """Return a hash of the names and contents of all files below a folder."""
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        digest.update(os.fsencode(path.relative_to(folder)))
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.digest()


def _paths_in(file: RatesFile) -> list[Path]:
    if isinstance(file, str | os.PathLike):
        return joined_paths(str(file)) or [Path(file)]
    return [Path(path) for path in file]


def _steps_of_rates(rate_choice: Choice, step_choice: Choice, log: Log) -> list[float]:
    """Return the steps, or else the epochs, at which a log has a rate."""
    rates = _find_rates(log, rate_choice)
    counter = columns.counter_of(log, rates, step_choice)
    if counter is None:
        columns.refuse_missing(log, "step", step_choice)
    return read_series(log, rates, counter).at


def _find_rates(log: Log, choice: Choice) -> Column:
    """Return the column of rates."""
    candidates = columns.rate_columns(log, choice)
    if not candidates and choice.name is None:
        candidates = columns.matching(log, names.is_unnamed)
    rates = columns.only(log, candidates, "lr", choice)
    if not log.rows:
        raise ValueError("has no rows under its header")
    return rates


def _only_log(path: Path) -> LogFiles:
    logs = find_logs(path)
    if not logs:
        raise ValueError(f"holds {NO_LOGS}")
    if len(logs) > 1:
        folders = join_names(str(log.path) for log in logs)
        raise ValueError(f"holds the logs of {len(logs)} runs. Name one of {folders}")
    return logs[0]


def _refuse_gaps(log: Log, rates: Column, cause: str) -> None:
    """Refuse the first row that has no rate, giving `cause`."""
    for row, row_with_rate in zip_longest(log.rows, rates.rows):
        if row != row_with_rate:
            raise ValueError(f"{log.row_word} {row}: {cause}")


def _refuse_unnamed_counter(log: Log, step_choice: Choice) -> None:
    """Refuse a log that seems to count its updates in a column of an unusual name."""
    if log.guesses_steps:
        return
    for column in columns.matching(log, names.mentions_steps):
        counts = [int(str(cell)) for cell in column.cells if str(cell).isdecimal()]
        gaps = [after - before for before, after in pairwise(counts)]
        if gaps and min(gaps) > 0 and max(gaps) > 1:
            columns.refuse_missing(log, "step", step_choice)


def _placed_rates(
    log: Log, rates: Column, counter: Column, by_epoch: bool, interpolate: bool | None
) -> Rates:
    """Return the rates of a file that has a counter."""
    series = read_series(log, rates, counter)
    counts, values = series
    in_epochs = names.is_epoch(counter.name)
    is_lightning = lightning.is_monitored_rate(log, rates, counter)
    numbers_updates = not in_epochs and (is_lightning or rates.shift is not None)
    places = counts if numbers_updates else _counted_from_zero(counts)

    # Epochs that count 0, 1, 2 still need their places in a schedule whose interval is an update.
    if places[0] == 0 and is_consecutive(counts) and (by_epoch or not in_epochs):
        return Rates(values)
    each_row_is_an_epoch = in_epochs and (log.format != "csv" or len(counts) == len(log.rows))
    if by_epoch and not each_row_is_an_epoch:
        raise ValueError(
            "with interval=epoch it needs one row for each epoch, and "
            f"{counter.name} does not count those"
        )

    is_sample = (log.format != "csv" or is_lightning) and not in_epochs
    if interpolate is None:
        holds_for_an_epoch = is_lightning and lightning.is_set_by_epoch(series)
        is_sample = is_sample and not holds_for_an_epoch and not log.has_only(2)
    if not is_sample or interpolate is False:
        return Rates(values, places, counter.name, in_epochs)
    places, values = with_whole_warmup(Series(places, values))
    return Rates(values, places, counter.name, is_sample=True)


def _find_counter(log: Log, rates: Column, choice: Choice, by_epoch: bool) -> Column | None:
    """Return the counter's column, or None if the file has none."""
    counter = columns.counter_of(log, rates, choice)
    if choice.name is not None:
        return counter
    epochs = columns.epoch_column(log)
    if epochs is not None and (by_epoch or counter is epochs):
        epoch_of = dict(zip(epochs.rows, parse_column(log, epochs), strict=True))
        distinct_epochs = len({epoch_of.get(row) for row in rates.rows})
        if distinct_epochs == len(rates.rows):
            return epochs
        # A resumed run logs a few epochs again, where a log of updates has many rows in each.
        may_be_resumed = log.format != "csv" or _goes_back(list(epoch_of.values()))
        if may_be_resumed and 2 * distinct_epochs > len(rates.rows) and not log.guesses_steps:
            return epochs
        if by_epoch:
            raise ValueError("with interval=epoch it needs one row for each epoch, and has several")
        return columns.step_column(log)

    # A full table of `step` and `lr`, such as a run's steps.csv, goes by its `step`. That holds
    # even beside a column such as `global_step`, which in any other log would come first.
    if rates.name.lower() == "lr" and rates.rows == log.rows:
        for steps in columns.matching(log, lambda name: name.lower() == "step")[:1]:
            is_full = steps.rows == log.rows
            if steps is not counter and is_full and is_consecutive(parse_steps(log, steps)):
                return steps
    return counter


def _goes_back(counts: list[float]) -> bool:
    return any(after < before for before, after in pairwise(counts))


def _counted_from_zero(counts: list[float]) -> list[float]:
    if _counts_from_one(counts):
        return [value - 1 for value in counts]
    return counts


def _counts_from_one(counts: list[float]) -> bool:
    """Guess whether a counter starts from one: 1, 2, 3 and 1, 31, 61 do, and 1, 30, 60 does not."""
    if counts[0] != 1:
        return False
    if is_consecutive(counts):
        return True
    gaps = [after - before for before, after in pairwise(counts)]
    if len(gaps) < 2 or any(gap % 1 != 0 for gap in gaps):
        return False
    common_stride = math.gcd(*map(int, gaps))
    return common_stride > 1
