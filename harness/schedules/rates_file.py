"""Read the rates in a CSV file, as a run, a tracker or a spreadsheet saves it, and write one.

A file's *counter* is the column of steps or epochs that says where each rate begins. The helpers
here raise ValueError with a cause, which `reading` turns into a refusal that names the file.
"""

from __future__ import annotations

import csv
import math
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from harness.system.files import atomic_write
from harness.system.logs import Log, reading
from harness.system.sheets import count


class Rates(NamedTuple):
    """The rates in a file, and where in a run each one begins."""

    values: list[float]
    places: list[float] | None = None
    """The step or epoch at which each begins, from 0. None if there is one for every interval."""
    counter: str = "step"
    """The name of the column that gave the places."""
    in_epochs: bool = False
    """Whether the places count epochs."""


def read_rates(path: Path, by_epoch: bool = False) -> Rates:
    """Read a rates file. `by_epoch` says that the schedule's interval is an epoch."""
    with reading(path, "file") as log:
        rate_column = log.rates()
        if not log.rows:
            raise ValueError("has no rows under its header")
        counter_column = _find_counter(log, rate_column, by_epoch)
        if counter_column is None:
            cause = "has no rate, and no step says where the others belong"
            return Rates(_rate_of_every_row(log, rate_column, cause))

        named_columns = [name for name in log.names if name]
        if len(named_columns) == 2:
            # A log of several things has gaps, but here a row with no rate would have no purpose.
            _rate_of_every_row(log, rate_column, "has no rate")
        return _placed_rates(log, rate_column, counter_column, by_epoch)


def write_rates(path: Path, rates: Iterable[float]) -> None:
    """Write a rates file with one row for each update."""
    with atomic_write(path) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(("step", "lr"))
        writer.writerows(enumerate(rates))


def _rate_of_every_row(log: Log, rate_column: int, cause: str) -> list[float]:
    """Return the column's rates, or refuse the first row that has none, giving `cause`."""
    rates = []
    for (line, _), rate in zip(log.rows, log.cells(rate_column), strict=True):
        if rate is None:
            raise ValueError(f"line {line}: {cause}")
        rates.append(rate)
    return rates


def _placed_rates(log: Log, rate_column: int, counter_column: int, by_epoch: bool) -> Rates:
    """Return the rates of a file that has a counter."""
    counts, rates = log.series(rate_column, counter_column)
    counter = log.names[counter_column]
    in_epochs = counter_column == log.epochs
    # Epochs that count 0, 1, 2 still need their places in a schedule whose interval is an update.
    if _is_consecutive(counts) and (by_epoch or not in_epochs):
        return Rates(rates)
    each_row_is_an_epoch = in_epochs and len(counts) == len(log.rows)
    if by_epoch and not each_row_is_an_epoch:
        raise ValueError(
            "with interval=epoch it needs one row for each epoch, and "
            f"{counter} does not count those"
        )
    return Rates(rates, _counted_from_zero(counts), counter, in_epochs)


def _find_counter(log: Log, rate_column: int, by_epoch: bool) -> int | None:
    """Return the index of the counter's column, or None if the file has none."""
    if log.epochs is not None and (by_epoch or log.steps is None):
        rows = zip(log.cells(log.epochs), log.cells(rate_column), strict=True)
        epochs_with_rate = [epoch for epoch, rate in rows if rate is not None]
        if len(set(epochs_with_rate)) == len(epochs_with_rate):
            return log.epochs
        if by_epoch:
            raise ValueError("with interval=epoch it needs one row for each epoch, and has several")

    # A full table of `step` and `lr`, such as a run's steps.csv, goes by its `step`. That holds
    # even beside a column such as `global_step`, which in any other log would come first.
    names = [name.lower() for name in log.names]
    if "step" in names and names.index("step") != log.steps and names[rate_column] == "lr":
        step_column = names.index("step")
        steps = [step or 0 for step in log.cells(step_column, count)]
        if None not in log.cells(rate_column) and _is_consecutive(steps):
            return step_column
    return log.steps


def _is_consecutive(counts: list[float]) -> bool:
    """Return whether the counts are 0, 1, 2... or 1, 2, 3..."""
    return counts[0] in (0, 1) and all(after == before + 1 for before, after in pairwise(counts))


def _counted_from_zero(counts: list[float]) -> list[float]:
    if _counts_from_one(counts):
        return [value - 1 for value in counts]
    return counts


def _counts_from_one(counts: list[float]) -> bool:
    """Guess whether a counter starts from one: 1, 2, 3 and 1, 31, 61 do, and 1, 30, 60 does not."""
    if counts[0] != 1:
        return False
    if _is_consecutive(counts):
        return True
    gaps = [after - before for before, after in pairwise(counts)]
    if len(gaps) < 2 or any(gap % 1 != 0 for gap in gaps):
        return False
    common_stride = math.gcd(*map(int, gaps))
    return common_stride > 1
