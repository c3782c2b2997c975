"""Numbers against steps, in CSV files as scripts, spreadsheets, TensorBoard and W&B save them."""

from __future__ import annotations

import csv
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from harness.errors import InputError, join_names
from harness.system.sheets import Sheet, count, decimal

MAX_BYTES = 256 * 2**20

_STEPS = ("global step", "step", "steps", "iteration", "iter", "update", "updates")
_EPOCHS = ("epoch", "epochs")
_SEPARATOR = re.compile(r"[,;|\t]")
_RATE = re.compile(r"\b(lr|learning ?rate|rate)\b")


class Series(NamedTuple):
    """A column's filled cells, in the counter's order."""

    at: list[float]
    values: list[float]


def words(name: str) -> str:
    """`train/learning_rate` as `train learning rate`. W&B puts a run's name before ` - `."""
    return " ".join(re.findall(r"[^\W_]+", name.rpartition(" - ")[2].lower()))


def is_rate(name: str) -> bool:
    own = words(name)
    return (
        bool(_RATE.search(own))
        and ("rate" not in own.replace("learning rate", "").split() or own == "rate")
        and not {"momentum", "decay"} & {*own.split()}
    )


@dataclass(frozen=True)
class Log:
    """Its methods raise ValueError with a cause, which `reading` turns into a refusal."""

    names: list[str]
    rows: list[tuple[int, list[str]]]

    def columns(self, is_wanted: Callable[[str], bool]) -> list[int]:
        """Or else TensorBoard's `Value`. W&B adds a minimum and a maximum beside each column."""
        own = [
            (i, n) for i, n in enumerate(self.names) if not n.upper().endswith(("__MIN", "__MAX"))
        ]
        return [i for i, n in own if is_wanted(n)] or [i for i, n in own if n.lower() == "value"]

    def only(self, columns: list[int], what: str, advice: str = "Keep one") -> int:
        if len(columns) > 1:
            raise ValueError(
                f"has {len(columns)} columns of {what}: "
                f"{join_names(self.names[i] for i in columns)}. {advice}"
            )
        if not columns:
            raise ValueError(
                f"has no column named {what}, only {join_names(filter(None, self.names), 8)}"
            )
        return columns[0]

    def rates(self, among: Iterable[int] | None = None) -> int:
        found = [i for i in self.columns(is_rate) if among is None or i in among]
        return self.only([i for i in found if words(self.names[i]) == "lr"] or found, "lr")

    @property
    def steps(self) -> int | None:
        """A trainer's own count comes before a tracker's, which counts calls of `log`."""
        own = [words(name) for name in self.names]
        found = (
            i
            for kind in _STEPS
            for i, name in enumerate(own)
            if name == kind or (" " in kind and name.endswith(kind))
        )
        return next(found, None)

    @property
    def epochs(self) -> int | None:
        return next(
            (i for i, name in enumerate(self.names) if words(name).rpartition(" ")[2] in _EPOCHS),
            None,
        )

    def cells(
        self, column: int, read: Callable[[str], float] = decimal, any_number: bool = False
    ) -> list[float | None]:
        found: list[float | None] = []
        for line, cells in self.rows:
            text = cells[column] if column < len(cells) else ""
            try:
                value = read(text) if text else None
            except ValueError:
                raise ValueError(
                    f"line {line}: {self.names[column]} is {text!r}, which is not a number"
                ) from None
            if not (value is None or any_number or 0 <= value < math.inf):
                raise ValueError(
                    f"line {line}: {self.names[column]} is {text}, but must be finite and "
                    "not negative"
                )
            found.append(value)
        return found

    def series(self, column: int, counter: int, any_number: bool = False) -> Series:
        """Where a resumed run went back, its later rows count."""
        places = self.cells(counter, decimal if counter == self.epochs else count)
        pairs = zip(self.rows, places, self.cells(column, any_number=any_number), strict=True)
        filled = [(row[0], at, value) for row, at, value in pairs if value is not None]
        rows = [(line, at, value) for line, at, value in filled if at is not None]
        if len(rows) < len(filled):
            line = next(line for line, at, _ in filled if at is None)
            raise ValueError(f"line {line}: has no {self.names[counter]}")
        if not rows:
            raise ValueError(f"has no rows with a value for {self.names[column]}")
        kept: dict[float, float] = {}
        for (_, before, _), (line, at, value) in pairwise([(0, -1.0, 0.0), *rows]):
            if at < before and at in kept:
                if at == rows[0][1]:
                    raise ValueError(
                        f"line {line}: {self.names[counter]} starts again at {at:g}. Keep "
                        "one run in a file"
                    )
                kept = {own: old for own, old in kept.items() if own < at}
            kept[at] = value
        order = sorted(kept)
        return Series(order, [kept[at] for at in order])


@contextmanager
def reading(path: Path, key: str) -> Iterator[Log]:
    """Whatever is wrong with the file, inside the block too, is refused under `key`."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"is past the limit of {MAX_BYTES >> 20} MiB")
        if not path.is_file():
            raise ValueError("is not an ordinary file")
        # Only the numbers matter, so a title in another encoding may come out garbled.
        with path.open(encoding="utf-8-sig", errors="replace") as lines:
            sheet = Sheet.find(lines, "lr".__eq__, _is_counter, _is_rate_alone)
            if sheet is None:
                raise ValueError(
                    "has no column named lr or step. It must be a CSV file in UTF-8, with "
                    "a header row"
                )
            log = Log(sheet.names, list(sheet.rows()))
        for line, cells in log.rows:
            if any(cells[len(log.names) :]):
                raise ValueError(
                    f"line {line} has more cells than the header. Is a comma a decimal mark?"
                )
        yield log
    except OSError as error:
        raise InputError(key, f"{path}: {error.strerror}") from error
    except InputError:
        raise
    except (ValueError, csv.Error) as error:
        raise InputError(key, f"{path}: {error}") from error


def _is_counter(name: str) -> bool:
    own = words(name)
    return not _SEPARATOR.search(name) and (
        own in (*_STEPS, *_EPOCHS) or own.endswith("global step")
    )


def _is_rate_alone(name: str) -> bool:
    return (
        not _SEPARATOR.search(name)
        and (is_rate(name) or name == "value")
        and len(words(name).split()) < 4
    )
