"""Read a training log from a CSV file, as scripts, spreadsheets, TensorBoard and W&B save them.

Each of those names its columns in its own way, so this module guesses from the names which column
holds the learning rate, and which is the counter: the steps or the epochs.
"""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from harness.errors import InputError, join_names
from harness.system.sheets import Sheet, count, decimal

MAX_BYTES = 256 * 2**20

# In order of preference. A trainer's own count comes before a tracker's `step`, which counts calls
# of `log`.
_STEP_NAMES = ("global step", "step", "steps", "iteration", "iter", "update", "updates")
_EPOCH_NAMES = ("epoch", "epochs")
_SEPARATOR = re.compile(r"[,;|\t]")
_RATE_WORD = re.compile(r"\b(lr|learning ?rate|rate)\b")
_MAX_WORDS_IN_RATE_HEADER = 3
"""A longer line that mentions the rate is taken for a title."""


class Series(NamedTuple):
    """The filled cells of a column, in the counter's order."""

    at: list[float]
    """The step or the epoch of each value."""
    values: list[float]


class _Point(NamedTuple):
    """A filled cell, with its line in the file and its step or epoch."""

    line: int
    at: float
    value: float


def words(name: str) -> str:
    """Return a column's name as lower-case words: `train/Loss` gives `train loss`."""
    name = name.rpartition(" - ")[2]  # W&B puts a run's name before ` - `
    return " ".join(re.findall(r"[^\W_]+", name.lower()))


def is_rate(name: str) -> bool:
    """Return whether a column's name says that it holds a learning rate."""
    text = words(name)
    if text == "rate":
        return True
    if not _RATE_WORD.search(text):
        return False
    is_other_rate = "rate" in text.replace("learning rate", "").split()  # such as `error rate`
    is_other_setting = "momentum" in text.split() or "decay" in text.split()  # such as `lr decay`
    return not is_other_rate and not is_other_setting


@dataclass(frozen=True)
class Log:
    """The text of a log's cells. Columns are given and returned by their index.

    Its methods raise ValueError with a cause, which `reading` turns into a refusal.
    """

    names: list[str]
    """The header's names."""
    rows: list[tuple[int, list[str]]]
    """The line number and the cells of each row."""

    def columns(self, is_wanted: Callable[[str], bool]) -> list[int]:
        """Return the columns whose names are wanted, or else TensorBoard's `Value` column."""
        wanted = []
        named_value = []
        for column, name in enumerate(self.names):
            # W&B adds a minimum and a maximum beside each column.
            if name.upper().endswith(("__MIN", "__MAX")):
                continue
            if is_wanted(name):
                wanted.append(column)
            elif name.lower() == "value":
                named_value.append(column)
        return wanted or named_value

    def only(self, columns: list[int], what: str, advice: str = "Keep one") -> int:
        """Return the one column in `columns`. None, or several, is an error that names `what`."""
        if len(columns) > 1:
            names = join_names(self.names[column] for column in columns)
            raise ValueError(f"has {len(columns)} columns of {what}: {names}. {advice}")
        if not columns:
            names = join_names([name for name in self.names if name], most=8)
            raise ValueError(f"has no column named {what}, only {names}")
        return columns[0]

    def rates(self, among: Iterable[int] | None = None) -> int:
        """Return the column of the learning rate. Of several, one that is called `lr` wins."""
        candidates = self.columns(is_rate)
        if among is not None:
            allowed = set(among)
            candidates = [column for column in candidates if column in allowed]
        named_lr = [column for column in candidates if words(self.names[column]) == "lr"]
        return self.only(named_lr or candidates, "lr")

    @property
    def steps(self) -> int | None:
        """The column that counts updates, if there is one."""
        for step_name in _STEP_NAMES:
            for column, name in enumerate(self.names):
                if _is_named(name, step_name):
                    return column
        return None

    @property
    def epochs(self) -> int | None:
        """The column that counts epochs, if there is one."""
        for column, name in enumerate(self.names):
            last_word = words(name).rpartition(" ")[2]
            if last_word in _EPOCH_NAMES:
                return column
        return None

    def cells(
        self, column: int, parse: Callable[[str], float] = decimal, any_number: bool = False
    ) -> list[float | None]:
        """Return a column's number in each row, or None where the cell is empty.

        The numbers must be finite and not negative, unless `any_number` is set.
        """
        values: list[float | None] = []
        for line, cells in self.rows:
            text = cells[column] if column < len(cells) else ""
            if not text:
                values.append(None)
                continue
            try:
                value = parse(text)
            except ValueError:
                raise ValueError(
                    f"line {line}: {self.names[column]} is {text!r}, which is not a number"
                ) from None
            if not any_number and not 0 <= value < math.inf:
                raise ValueError(
                    f"line {line}: {self.names[column]} is {text}, but must be finite and "
                    "not negative"
                )
            values.append(value)
        return values

    def series(self, column: int, counter: int, any_number: bool = False) -> Series:
        """Return a column's values against the column `counter`, of steps or epochs.

        Where a resumed run went back and logged steps again, its later rows count.
        """
        points = self._points(column, counter, any_number)
        value_at: dict[float, float] = {}
        previous_at = -math.inf
        for point in points:
            went_back = point.at < previous_at and point.at in value_at
            if went_back:
                if point.at == points[0].at:
                    raise ValueError(
                        f"line {point.line}: {self.names[counter]} starts again at "
                        f"{point.at:g}. Keep one run in a file"
                    )
                value_at = {at: value for at, value in value_at.items() if at < point.at}
            value_at[point.at] = point.value
            previous_at = point.at
        positions = sorted(value_at)
        return Series(positions, [value_at[at] for at in positions])

    def _points(self, column: int, counter: int, any_number: bool) -> list[_Point]:
        """Return the column's filled cells in the file's order. There must be at least one."""
        # An epoch may be a fraction, and a step may have its thousands grouped.
        parse_counter = decimal if counter == self.epochs else count
        positions = self.cells(counter, parse_counter)
        values = self.cells(column, any_number=any_number)
        points = []
        for (line, _), at, value in zip(self.rows, positions, values, strict=True):
            if value is None:
                continue
            if at is None:
                raise ValueError(f"line {line}: has no {self.names[counter]}")
            points.append(_Point(line, at, value))
        if not points:
            raise ValueError(f"has no rows with a value for {self.names[column]}")
        return points


@contextmanager
def reading(path: Path, key: str) -> Iterator[Log]:
    """Yield the log in a file, and refuse whatever is wrong with it as bad input under `key`.

    That includes a ValueError that is raised inside the block.
    """
    try:
        yield _read_log(path)
    except OSError as error:
        raise InputError(key, f"{path}: {error.strerror}") from error
    except InputError:
        raise
    except (ValueError, csv.Error) as error:
        raise InputError(key, f"{path}: {error}") from error


def _read_log(path: Path) -> Log:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"is past the limit of {MAX_BYTES // 2**20} MiB")
    if not path.is_file():
        raise ValueError("is not an ordinary file")
    # Only the numbers matter, so a title in another encoding may come out garbled.
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        sheet = Sheet.find(lines, _is_lr_header, _is_counter_header, _is_rate_header)
        if sheet is None:
            raise ValueError(
                "has no column named lr or step. It must be a CSV file in UTF-8, with a header row"
            )
        rows = list(sheet.rows())
    for line, cells in rows:
        cells_past_header = cells[len(sheet.names) :]
        if any(cells_past_header):
            raise ValueError(
                f"line {line} has more cells than the header. Is a comma a decimal mark?"
            )
    return Log(sheet.names, rows)


def _is_named(name: str, step_name: str) -> bool:
    """Return whether a column has this name. Only `global step` may come after other words."""
    if step_name == "global step":
        return words(name).endswith(step_name)
    return words(name) == step_name


def _is_lr_header(name: str) -> bool:
    return name == "lr"


def _is_counter_header(name: str) -> bool:
    if _SEPARATOR.search(name):  # the line was split at the wrong separator
        return False
    if words(name) in _EPOCH_NAMES:
        return True
    return any(_is_named(name, step_name) for step_name in _STEP_NAMES)


def _is_rate_header(name: str) -> bool:
    if _SEPARATOR.search(name):  # the line was split at the wrong separator
        return False
    is_short = len(words(name).split()) <= _MAX_WORDS_IN_RATE_HEADER
    return is_short and (is_rate(name) or name == "value")
