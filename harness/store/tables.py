"""Read and write a run's CSV logs: steps.csv, evals.csv and rounds.csv."""

from __future__ import annotations

import csv
import logging
import math
import os
import shutil
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from harness.errors import join_names
from harness.system.files import as_write_error, atomic_write, set_aside
from harness.system.sheets import Sheet, as_text, count, decimal

log = logging.getLogger(__name__)

Row = dict[str, float]
"""One line of a log, by column. Empty cells are left out."""

FROZEN_COLUMN = "frozen_tensors"
"""The column of rounds.csv that counts the parameters which are frozen, where there are any."""

_COUNTERS = ("step", "epoch")


@dataclass(frozen=True)
class Table:
    """One kind of log, whose methods take the run folder that holds the file.

    The file is read leniently, since people open and save it in spreadsheets. A missing file
    counts as one with no rows.
    """

    name: str
    """The name of the file."""
    first_columns: tuple[str, ...]
    """The columns that the file always starts with."""
    lag: int
    """A row exists once `step + lag` updates are complete."""

    def columns(self, folder: Path) -> list[str]:
        """Return `first_columns`, followed by the other columns that the file has."""
        with self._open_sheet(folder) as sheet:
            header = self._header(sheet) if sheet else []
        columns = list(self.first_columns)
        for name in header:
            if name and name not in columns:
                columns.append(name)
        return columns

    def rows(self, folder: Path, completed: float = math.inf) -> Iterator[Row]:
        """Yield the readable rows that existed after `completed` updates."""
        for row in self._parse_lines(folder):
            if row is not None and row["step"] + self.lag <= completed:
                yield row

    def missing(self, folder: Path, steps: Sequence[int]) -> list[Sequence[int]]:
        """Return the stretches of `steps`, which must be sorted, that have no row."""
        # A run may have millions of steps, so each gets a byte: 1 if it has a row.
        has_row = bytearray(len(steps))
        for row in self.rows(folder):
            index = bisect_left(steps, row["step"])
            if index < len(steps) and steps[index] == row["step"]:
                has_row[index] = 1
        has_row.append(1)  # this ends a gap that reaches the last step

        gaps = []
        gap_start = has_row.find(0)
        while gap_start >= 0:
            gap_end = has_row.find(1, gap_start)
            gaps.append(steps[gap_start:gap_end])
            gap_start = has_row.find(0, gap_end)
        return gaps

    def is_damaged(self, folder: Path) -> bool:
        """Return whether the file holds text that `rows` leaves out.

        The last line does not count, since a kill may cut it short.
        """
        follows_unreadable_line = False
        for row in self._parse_lines(folder):
            if follows_unreadable_line:
                return True
            follows_unreadable_line = row is None
        return False

    def copy(
        self, source: Path, target: Path, completed: float, columns: Sequence[str] = ()
    ) -> None:
        """Write the log in the folder `target`, as that in `source` was after `completed` updates.

        The two folders may be the same. The columns are the source's, unless `columns` are given.
        """
        with atomic_write(target / self.name) as file:
            columns = columns or self.columns(source)
            csv.writer(file, lineterminator="\n").writerow(map(as_text, columns))
            _write_rows(file, columns, self.rows(source, completed))

    def _parse_lines(self, folder: Path) -> Iterator[Row | None]:
        """Yield a row for each line below the header, or None for a line that can't be read."""
        with self._open_sheet(folder) as sheet:
            if sheet is not None:
                try:
                    yield from _parse_rows(self._header(sheet), sheet)
                    return
                except csv.Error:
                    pass
        # There was no header, or the CSV reader gave up. What is left counts as two unreadable
        # lines, so that it is not taken for a last line that a kill cut short.
        path = folder / self.name
        if path.is_file() and path.stat().st_size > 0:
            yield None
            yield None

    def _header(self, sheet: Sheet) -> list[str]:
        """Return the file's column names, with those of `first_columns` back in lower case."""
        header = []
        for name in sheet.names:
            if name.lower() in self.first_columns:
                name = name.lower()
            header.append(name)
        return header

    @contextmanager
    def _open_sheet(self, folder: Path) -> Iterator[Sheet | None]:
        """Yield the open file, or None if it is missing or has no header with a `step` column."""
        path = folder / self.name
        if not path.is_file():
            yield None
            return
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            try:
                sheet = Sheet.find(file, lambda name: name == "step")
            except csv.Error:
                sheet = None
            yield sheet


STEPS = Table("steps.csv", ("step", "epoch", "lr", "loss", "elapsed"), lag=1)
"""The log with a row for each update. Its `step` is the update's number, from 0."""

EVALS = Table("evals.csv", ("step", "epoch"), lag=0)
"""The log with a row for each evaluation. Its `step` is the number of updates before it."""

ROUNDS = Table("rounds.csv", ("step",), lag=0)
"""The log of the evaluations at the ends of a sweep's rounds."""


def measurements(row: Mapping[str, float]) -> dict[str, float]:
    """Return a row without the columns that only say when it was logged."""
    return {name: value for name, value in row.items() if name not in ("step", "epoch", "elapsed")}


def missing_rows(
    folder: Path, completed: int, evaluates: Callable[[int], bool], since: int
) -> list[str]:
    """Return a sentence on each log that lacks rows, in a run of `completed` updates.

    `evaluates` tells whether an evaluation is due after a number of updates. It has only held
    since update `since`, so earlier evaluations are not looked for.
    """
    evaluated_steps = [step for step in range(since + 1, completed + 1) if evaluates(step)]
    expected_steps = {STEPS: range(completed), EVALS: evaluated_steps}
    sentences = []
    for table, steps in expected_steps.items():
        gaps = table.missing(folder, steps)
        if gaps:
            spans = join_names(_describe_span(gap) for gap in gaps)
            sentences.append(f"{folder / table.name} has no rows for steps {spans}")
    return sentences


class TableWriter:
    """A writer that appends to a log, once it has dropped the rows after `completed` updates."""

    def __init__(self, table: Table, folder: Path, completed: int) -> None:
        self._table = table
        self._folder = folder
        self._path = folder / table.name
        if table.is_damaged(folder):
            backup = set_aside(self._path, copy=True)
            log.warning(
                "%s has lines that can't be read. They are kept in %s", self._path, backup.name
            )
        self._columns = table.columns(folder)
        self._file = self._rewrite_and_open(completed)

    def append(self, rows: Sequence[Mapping[str, float]]) -> None:
        """Write rows at the end of the log. A key that is new becomes a new column."""
        keys = set().union(*rows)
        if not keys.issubset(self._columns):
            self._add_columns(rows)
        with as_write_error(self._path):
            _write_rows(self._file, self._columns, rows)
            self._file.flush()

    def sync(self) -> None:
        """Get the rows to the disk, even if the file has been removed or saved over meanwhile."""
        with as_write_error(self._path):
            if self._was_removed_or_replaced():
                self._restore_file()
            os.fsync(self._file.fileno())

    def close(self) -> None:
        """Close the file, without waiting for the disk."""
        with as_write_error(self._path):
            self._file.close()

    def _add_columns(self, rows: Sequence[Mapping[str, float]]) -> None:
        """Write the file again, with a column for each new key of `rows`."""
        self.sync()
        self.close()
        for row in rows:
            for name in row:
                if name not in self._columns:
                    self._columns.append(name)
        self._file = self._rewrite_and_open()

    def _was_removed_or_replaced(self) -> bool:
        if not self._path.exists():
            return True
        return not os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())

    def _restore_file(self) -> None:
        """Put the rows back at the log's path. The file that is still open has all of them."""
        log.warning("%s was removed or replaced, and is written anew", self._path)
        if self._path.exists():
            set_aside(self._path)
        with self._file, atomic_write(self._path) as restored:
            self._file.seek(0)
            shutil.copyfileobj(self._file, restored)
        self._file = self._rewrite_and_open()

    def _rewrite_and_open(self, completed: float = math.inf) -> IO[str]:
        """Write the log again under the present columns, and open it to append to it."""
        self._table.copy(self._folder, self._folder, completed, self._columns)
        return self._path.open("a+", encoding="utf-8", newline="")  # `_restore_file` reads it


def _parse_rows(header: Sequence[str], sheet: Sheet) -> Iterator[Row | None]:
    """Yield what `_parse_row` gives for each line. The first shows how the counters are written."""
    parse_counter = None
    for _, cells in sheet.rows():
        if parse_counter is None:
            parse_counter = decimal if _counters_have_decimals(header, cells) else count
        yield _parse_row(header, cells, parse_counter)


def _counters_have_decimals(header: Sequence[str], first_row: Sequence[str]) -> bool:
    """Return whether a spreadsheet gave the counters three decimals, so that `50.000` is fifty.

    The mark may also group thousands, but not in a row whose measurements have it as their point.
    """
    counters = []
    measured = ""
    for name, cell in zip(header, first_row, strict=False):
        if name in _COUNTERS:
            counters.append(cell)
        else:
            measured += cell
    for mark in ".,":
        if mark in measured and any(cell.endswith(f"{mark}000") for cell in counters):
            return True
    return False


def _parse_row(
    header: Sequence[str], cells: Sequence[str], parse_counter: Callable[[str], float]
) -> Row | None:
    """Return a line's numbers, or None if it has no step, a bad number, or the wrong length."""
    row: Row = {}
    try:
        for name, cell in zip(header, cells, strict=True):
            if not cell:
                continue
            if cell.isdecimal():
                row[name] = int(cell)
            elif name in _COUNTERS:
                row[name] = int(parse_counter(cell))
            else:
                row[name] = decimal(cell)
    except (ValueError, OverflowError):
        return None
    return row if "step" in row else None


def _write_rows(file: IO[str], columns: Sequence[str], rows: Iterable[Mapping[str, float]]) -> None:
    """Write each row's values in the order of `columns`, with an empty cell for one it lacks."""
    csv.writer(file, lineterminator="\n").writerows(map(row.get, columns) for row in rows)


def _describe_span(steps: Sequence[int]) -> str:
    if len(steps) == 1:
        return str(steps[0])
    return f"{steps[0]} to {steps[-1]}"
