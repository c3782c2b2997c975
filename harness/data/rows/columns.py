"""The rows of one part of the data, held in memory, and read a column at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from harness.data.rows.cells import is_missing, to_number, to_word
from harness.data.rows.reader import Row, RowReader
from harness.data.seen_rows import content_key, key_array
from harness.errors import InputError, join_names, prefix_keys

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from harness.data.seen_rows import Keys

_MOST_COLUMNS_SHOWN = 20
_FEWEST_ROWS_TO_SUM = 4


class Columns:
    """The rows of a reader that have a value in the column `target`."""

    def __init__(self, reader: RowReader, target: str) -> None:
        self.reader = reader
        with prefix_keys(reader.key):
            rows = list(reader.rows())
        if not rows:
            raise InputError(reader.key, f"{reader.name} has no rows")
        self.names = list(dict.fromkeys(name for row in rows for name in row.cells))
        self.target = self.find("target", target)
        self.rows: list[Row] = []
        self.without_target: list[Row] = []
        for row in rows:
            if is_missing(row.cells.get(self.target)):
                self.without_target.append(row)
            else:
                self.rows.append(row)
        if not self.rows:
            raise InputError("target", f"the column {self.target} of {reader.name} is empty")

    def find(self, key: str, name: object) -> str:
        """Return the column that the setting `key` names. Letter case matters only if it must."""
        name = str(name).strip()
        if name in self.names:
            return name
        matches = self._by_lowercase.get(name.lower(), [])
        if len(matches) != 1:
            present = join_names(self.names, _MOST_COLUMNS_SHOWN)
            cause = f"{self.reader.name} has no column {name}. Its header gives: {present}"
            raise InputError(key, cause)
        return matches[0]

    def cells(self, name: str) -> list[Any]:
        """Return a column's cells as they were read."""
        column = self.find(self.reader.key, name)
        return [row.cells.get(column) for row in self.rows]

    def words(self, name: str) -> list[str]:
        """Return a column's cells as names."""
        return [to_word(cell) for cell in self.cells(name)]

    def numbers(self, name: str, advice: str = "") -> NDArray[Any]:
        """Return a column's numbers, with NaN for a missing one. Any other cell is refused."""
        import numpy as np

        numbers = []
        for index, cell in enumerate(self.cells(name)):
            number = to_number(cell)
            if number is None:
                cause = f"{name} is {cell!r:.40}, in a column of numbers. Write them like 1234.5"
                raise self.refusal(index, cause + advice)
            numbers.append(number)
        return np.array(numbers, np.float64)

    def keys(self, names: Iterable[str]) -> Keys:
        """Return the key of each row, which is made of its cells in these columns."""
        columns = [self.words(name) for name in sorted(names, key=str.lower)]
        return key_array(content_key(ascii(row).encode()) for row in zip(*columns, strict=True))

    def refuse_row_of_totals(self) -> None:
        """Refuse a last row that a spreadsheet's user has filled with the sums of the others."""
        if len(self.rows) < _FEWEST_ROWS_TO_SUM:
            return
        sums = 0
        for name in self.names:
            *others, last = [to_number(cell) or 0.0 for cell in self.cells(name)]
            summands = [number for number in others if number and not math.isnan(number)]
            sums += len(summands) > 2 and math.isclose(sum(summands), last, rel_tol=1e-6)
        says_total = "total" in str(list(self.rows[-1].cells.values())).lower()
        if sums >= (1 if says_total else 2):  # one column could add up by chance
            raise self.refusal(-1, "holds the sums of the other rows, and is no example. Remove it")

    def refusal(self, index: int, cause: str) -> InputError:
        """Return the error that refuses one of the rows."""
        return InputError(self.reader.key, f"{self.rows[index].place}: {cause}")

    @cached_property
    def _by_lowercase(self) -> dict[str, list[str]]:
        by_lowercase: dict[str, list[str]] = {}
        for name in self.names:
            by_lowercase.setdefault(name.lower(), []).append(name)
        return by_lowercase
