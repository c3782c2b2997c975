"""steps.csv and evals.csv."""

from __future__ import annotations

import csv
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from harness.errors import InputError
from harness.files import replacing


@dataclass(frozen=True)
class Table:
    name: str
    first_columns: tuple[str, ...]
    lag: int
    """A row exists once `step + lag` updates are complete."""

    def columns(self, folder: Path) -> list[str]:
        return next(self._lines(folder), list(self.first_columns))

    def rows(self, folder: Path, completed: float = float("inf")) -> Iterator[dict[str, float]]:
        """The rows that existed after `completed` updates, read one at a time."""
        lines = self._lines(folder)
        columns = next(lines, [])
        for number, cells in enumerate(lines, 2):
            try:
                row = {
                    name: int(cell) if name in ("step", "epoch") else float(cell)
                    for name, cell in zip(columns, cells, strict=True)
                    if cell
                }
                if row["step"] + self.lag > completed:
                    return
            except (ValueError, KeyError):
                raise InputError(
                    folder / self.name, f"line {number} is not as it was written"
                ) from None
            yield row

    def copy(
        self, source: Path, target: Path, completed: float, columns: Sequence[str] = ()
    ) -> None:
        """Write the target's table anew, as the source's stood after `completed` updates."""
        with replacing(target / self.name) as file:
            names = columns or self.columns(source)
            csv.writer(file, lineterminator="\n").writerow(names)
            _write(file, names, self.rows(source, completed))

    def _lines(self, folder: Path) -> Iterator[list[str]]:
        path = folder / self.name
        if path.exists():
            with path.open(encoding="utf-8", errors="replace") as file:
                # A kill can cut the last line short, and a power cut can leave zeros after it.
                yield from csv.reader(
                    line for line in file if line.endswith("\n") and "\0" not in line
                )


STEPS = Table("steps.csv", ("step", "epoch", "lr", "loss", "elapsed"), lag=1)
EVALS = Table("evals.csv", ("step", "epoch"), lag=0)


class TableWriter:
    """Appends to a table, after dropping the rows that came later than `completed` updates."""

    def __init__(self, table: Table, folder: Path, completed: int) -> None:
        self._table, self._folder = table, folder
        self._open(table.columns(folder), completed)

    def append(self, rows: Sequence[Mapping[str, float]]) -> None:
        if set().union(*rows).difference(self._columns):
            self.close()
            names = dict.fromkeys([*self._columns, *(name for row in rows for name in row)])
            self._open(list(names), float("inf"))
        _write(self._file, self._columns, rows)
        self._file.flush()

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _open(self, columns: list[str], completed: float) -> None:
        self._table.copy(self._folder, self._folder, completed, columns)
        self._columns = columns
        self._file = (self._folder / self._table.name).open("a", encoding="utf-8", newline="")


def _write(file: IO[str], columns: Sequence[str], rows: Iterable[Mapping[str, float]]) -> None:
    csv.writer(file, lineterminator="\n").writerows(map(row.get, columns) for row in rows)
