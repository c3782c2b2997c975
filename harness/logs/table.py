"""The table that a log of any format is read into."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

Cell = str | float


@dataclass(eq=False)
class Column:
    """The filled cells of one column. A log is sparse, so empty cells take no room."""

    name: str
    rows: list[int] = field(default_factory=list)
    """The number of each cell's row, which in a text file is its line."""
    cells: list[Cell] = field(default_factory=list)
    shift: int | None = None
    """What to add to a cell's step to get its update, counted from 0, if the trainer is known."""


@dataclass(frozen=True)
class Log:
    """One run's log, or several runs' side by side as W&B exports them."""

    format: Literal["csv", "json", "events"]
    columns: list[Column]
    rows: list[int]
    """The numbers of the rows that are not empty."""
    row_word: str = "line"
    """What a message calls a row."""
    guesses_steps: bool = False
    """Whether a counter goes by its name alone, and three digits after a mark are thousands."""

    def column(self, name: str) -> Column | None:
        """Return the column of exactly this name, if there is one."""
        for column in self.columns:
            if column.name == name:
                return column
        return None

    def has_only(self, count: int) -> bool:
        """Return whether this is a table of so many columns at most, as a person would write it."""
        named_columns = [column for column in self.columns if column.name]
        return self.format != "events" and len(named_columns) <= count


def collect_columns(
    records: Iterable[tuple[int, Mapping[str, Cell]]],
) -> tuple[list[Column], list[int]]:
    """Return the columns and the row numbers of records, which are numbered rows of named cells."""
    columns: dict[str, Column] = {}
    rows = []
    for row, record in records:
        rows.append(row)
        for name, cell in record.items():
            if name not in columns:
                columns[name] = Column(name)
            column = columns[name]
            column.rows.append(row)
            column.cells.append(cell)
    return list(columns.values()), rows
