"""Parse a log's cells, which a spreadsheet may have saved with any country's marks."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

from harness.logs.table import Cell, Column, Log
from harness.system.sheets import count, decimal

_MAY_BE_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+")
_FRACTION = re.compile(r"-?\d*([.,])\d+([eE][-+]?\d+)?")
_SAMPLED_CELLS = 100  # of each column, to learn the decimal mark from


def parse_column(
    log: Log, column: Column, parse: Callable[[str], float] = decimal, any_number: bool = False
) -> list[float]:
    """Return a column's numbers. They must be finite and not negative, unless `any_number`."""
    values = []
    for row, cell in zip(column.rows, column.cells, strict=True):
        try:
            value = parse(cell) if isinstance(cell, str) else cell
            float(value)
        except (ValueError, OverflowError):
            raise ValueError(
                f"{log.row_word} {row}: {column.name} is {cell!r:.40}, which is not a number"
            ) from None
        if not any_number and not 0 <= value < math.inf:
            raise ValueError(
                f"{log.row_word} {row}: {column.name} is {cell}, but must be finite and "
                "not negative"
            )
        values.append(value)
    return values


def parse_steps(log: Log, steps: Column) -> list[float]:
    """Return a column of steps, in which `50.000` may be fifty or fifty thousand.

    That is decided once for the column: by its other cells, or else by the log's decimal mark.
    """
    texts = [cell for cell in steps.cells if isinstance(cell, str) and not cell.isdigit()]
    doubtful = [text for text in texts if _MAY_BE_THOUSANDS.fullmatch(text)]
    if log.guesses_steps or not doubtful:
        return parse_column(log, steps, count if log.guesses_steps else _plain_step)

    mark = doubtful[0][-4]
    other_mark = "," if mark == "." else "."
    if any(mark in text and not _MAY_BE_THOUSANDS.fullmatch(text) for text in texts):
        return parse_column(log, steps, _plain_step)  # as 0.000 or 1000.000 shows
    if any(text.partition(mark)[2] != "000" for text in doubtful):
        return parse_column(log, steps, count)  # a step has no fraction, so 1.500 is 1500

    marks_used = _decimal_marks(log, steps)
    if marks_used == {other_mark}:
        return parse_column(log, steps, count)
    if marks_used == {mark} and len(doubtful) == len(steps.cells):
        return parse_column(log, steps, decimal)
    text = doubtful[0]
    row = steps.rows[steps.cells.index(text)]
    raise ValueError(
        f"{log.row_word} {row}: {steps.name} is {text}, which may be {decimal(text):.0f} or "
        f"{count(text):.0f}. Write the steps as plain whole numbers"
    )


def _plain_step(text: str) -> float:
    """Parse a step in which a point or a comma is a decimal mark, and a space groups thousands."""
    if "." in text or "," in text:
        return decimal(text)
    return count(text)


def _decimal_marks(log: Log, steps: Column) -> set[str]:
    """Return the marks in the other columns' numbers, where they can't be grouping thousands."""
    marks: set[str] = set()
    for column in log.columns:
        if column is not steps:
            marks.update(_decimal_mark(cell) for cell in column.cells[:_SAMPLED_CELLS])
    return marks - {""}


def _decimal_mark(cell: Cell) -> str:
    text = str(cell)
    fraction = _FRACTION.fullmatch(text)
    if fraction is None or _MAY_BE_THOUSANDS.fullmatch(text):
        return ""
    return fraction[1]
