"""steps.csv, evals.csv and rounds.csv."""

from __future__ import annotations

import csv
import logging
import math
import os
import shutil
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from harness.errors import join_names
from harness.system.files import as_write_error, atomic_write, set_aside
from harness.system.sheets import Sheet, count, decimal

log = logging.getLogger(__name__)

Row = dict[str, float]


@dataclass(frozen=True)
class Table:
    """One of a run's logs. It is read leniently, since people open and save it in spreadsheets."""

    name: str
    first_columns: tuple[str, ...]
    lag: int
    """A row exists once `step + lag` updates are complete."""

    def columns(self, folder: Path) -> list[str]:
        with self._sheet(folder) as sheet:
            return list(dict.fromkeys([*self.first_columns, *filter(None, self._names(sheet))]))

    def rows(self, folder: Path, completed: float = math.inf) -> Iterator[Row]:
        """The readable rows that existed after `completed` updates, one at a time."""
        return (row for row in self._parsed(folder) if row and row["step"] + self.lag <= completed)

    def missing(self, folder: Path, steps: Sequence[int]) -> list[Sequence[int]]:
        """The stretches of `steps` that have no row."""
        seen = bytearray(len(steps) + 1)
        seen[-1] = 1
        for row in self.rows(folder):
            place = bisect_left(steps, row["step"])
            if row["step"] in steps[place : place + 1]:
                seen[place] = 1
        gaps, end = [], 0
        while (start := seen.find(0, end)) >= 0:
            end = seen.find(1, start)
            gaps.append(steps[start:end])
        return gaps

    def is_damaged(self, folder: Path) -> bool:
        """Whether it holds text that `rows` leaves out. A kill may cut the last line short."""
        rows = self._parsed(folder)
        return any(row is None for row in rows) and any(True for _ in rows)

    def copy(
        self, source: Path, target: Path, completed: float, columns: Sequence[str] = ()
    ) -> None:
        """Write the target's table anew, as the source's stood after `completed` updates."""
        with atomic_write(target / self.name) as file:
            names = columns or self.columns(source)
            csv.writer(file, lineterminator="\n").writerow(names)
            _write(file, names, self.rows(source, completed))

    def _parsed(self, folder: Path) -> Iterator[Row | None]:
        """None stands for a line that can't be read."""
        with self._sheet(folder) as sheet:
            names = self._names(sheet)
            try:
                for _, cells in sheet.rows() if sheet else ():
                    yield _row(names, cells)
            except csv.Error:
                sheet = None
        path = folder / self.name
        if not sheet and path.is_file() and path.stat().st_size:
            yield from (None, None)

    def _names(self, sheet: Sheet | None) -> list[str]:
        names = sheet.names if sheet else []
        return [name.lower() if name.lower() in self.first_columns else name for name in names]

    @contextmanager
    def _sheet(self, folder: Path) -> Iterator[Sheet | None]:
        if not (folder / self.name).is_file():
            yield None
            return
        with (folder / self.name).open(encoding="utf-8-sig", errors="replace") as file:
            sheet = None
            with suppress(csv.Error):
                sheet = Sheet.find(file, lambda name: name == "step")
            yield sheet


def _row(names: Sequence[str], cells: Sequence[str]) -> Row | None:
    try:
        row = {
            name: int(count(cell))
            if name in ("step", "epoch") or cell.isdecimal()
            else decimal(cell)
            for name, cell in zip(names, cells, strict=True)
            if cell
        }
    except (ValueError, OverflowError):
        return None
    return row if "step" in row else None


STEPS = Table("steps.csv", ("step", "epoch", "lr", "loss", "elapsed"), lag=1)
EVALS = Table("evals.csv", ("step", "epoch"), lag=0)
ROUNDS = Table("rounds.csv", ("step",), lag=0)
"""The evaluations at the ends of a sweep's rounds."""


def missing_rows(
    folder: Path, completed: int, evaluates: Callable[[int], bool], since: int
) -> list[str]:
    """A sentence on each log that lacks rows. `evaluates` has held since update `since`."""
    evaluated = list(filter(evaluates, range(since + 1, completed + 1)))
    found = []
    for table, steps in ((STEPS, range(completed)), (EVALS, evaluated)):
        if gaps := table.missing(folder, steps):
            spans = [f"{gap[0]} to {gap[-1]}" if len(gap) > 1 else str(gap[0]) for gap in gaps]
            found.append(f"{folder / table.name} has no rows for steps {join_names(spans)}")
    return found


class TableWriter:
    """Appends to a table, after dropping the rows that came later than `completed` updates."""

    def __init__(self, table: Table, folder: Path, completed: int) -> None:
        self._table, self._path = table, folder / table.name
        if table.is_damaged(folder):
            kept = set_aside(self._path, copy=True).name
            log.warning("%s has lines that can't be read. They are kept in %s", self._path, kept)
        self._open(table.columns(folder), completed)

    def append(self, rows: Sequence[Mapping[str, float]]) -> None:
        if set().union(*rows).difference(self._columns):
            self.sync()
            self.close()
            names = dict.fromkeys([*self._columns, *(name for row in rows for name in row)])
            self._open(list(names), math.inf)
        with as_write_error(self._path):
            _write(self._file, self._columns, rows)
            self._file.flush()

    def sync(self) -> None:
        """Get the rows to the disk, even if the file has been removed or saved over meanwhile."""
        with as_write_error(self._path):
            own = os.fstat(self._file.fileno())
            if not (self._path.exists() and os.path.samestat(own, self._path.stat())):
                log.warning("%s was removed or replaced, and is written anew", self._path)
                if self._path.exists():
                    set_aside(self._path)
                with self._file, atomic_write(self._path) as file:
                    self._file.seek(0)
                    shutil.copyfileobj(self._file, file)
                self._open(self._columns, math.inf)
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with as_write_error(self._path):
            self._file.close()

    def _open(self, columns: list[str], completed: float) -> None:
        self._table.copy(self._path.parent, self._path.parent, completed, columns)
        self._columns = columns
        self._file = self._path.open("a+", encoding="utf-8", newline="")


def _write(file: IO[str], columns: Sequence[str], rows: Iterable[Mapping[str, float]]) -> None:
    csv.writer(file, lineterminator="\n").writerows(map(row.get, columns) for row in rows)
