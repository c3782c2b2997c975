"""Read the rates in a CSV file, as a run, a tracker or a spreadsheet saves it."""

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
    values: list[float]
    places: list[float] | None = None
    """Where each begins, from 0, if not one an interval."""
    counter: str = "step"
    """The column that gave the places."""
    in_epochs: bool = False


def read_rates(path: Path, by_epoch: bool = False) -> Rates:
    with reading(path, "file") as log:
        column = log.rates()
        if not log.rows:
            raise ValueError("has no rows under its header")
        counter = _counter(log, column, by_epoch)
        if counter is None:
            cells = log.cells(column)
            if None in cells:
                line = log.rows[cells.index(None)][0]
                raise ValueError(
                    f"line {line}: has no rate, and no step says where the others belong"
                )
            return Rates([rate for rate in cells if rate is not None])
        if sum(map(bool, log.names)) == 2 and None in (cells := log.cells(column)):
            # A log of several things has gaps, but here the row would have no purpose.
            raise ValueError(f"line {log.rows[cells.index(None)][0]}: has no rate")
        at, values = log.series(column, counter)
        places, in_epochs = _from_zero(at), counter == log.epochs
        if by_epoch and not (_counts_up(at) or (in_epochs and len(at) == len(log.rows))):
            raise ValueError(
                "with interval=epoch it needs one row for each epoch, and "
                f"{log.names[counter]} does not count those"
            )
        if _counts_up(at) and (by_epoch or not in_epochs):
            return Rates(values)
        return Rates(values, places, log.names[counter], in_epochs)


def write_rates(path: Path, rates: Iterable[float]) -> None:
    with atomic_write(path) as file:
        csv.writer(file, lineterminator="\n").writerows([("step", "lr"), *enumerate(rates)])


def _counter(log: Log, column: int, by_epoch: bool) -> int | None:
    names = [name.lower() for name in log.names]
    if log.epochs is not None and (by_epoch or log.steps is None):
        filled = [
            at
            for at, rate in zip(log.cells(log.epochs), log.cells(column), strict=True)
            if rate is not None
        ]
        if len(set(filled)) == len(filled):
            return log.epochs
        if by_epoch:
            raise ValueError("with interval=epoch it needs one row for each epoch, and has several")
    if "step" in names and names.index("step") != log.steps and names[column] == "lr":
        own = log.cells(names.index("step"), count)
        if None not in log.cells(column) and _counts_up([at or 0 for at in own]):
            return names.index("step")
    return log.steps


def _counts_up(at: list[float]) -> bool:
    return at[0] in (0, 1) and all(after == before + 1 for before, after in pairwise(at))


def _from_zero(at: list[float]) -> list[float]:
    """1, 31, 61 counts from one, and 1, 30, 60 does not."""
    gaps = [after - before for before, after in pairwise(at)]
    is_whole = len(at) > 2 and all(gap % 1 == 0 for gap in gaps)
    from_one = at[0] == 1 and (_counts_up(at) or (is_whole and math.gcd(*map(int, gaps)) > 1))
    return [own - from_one for own in at]
