"""Read the `lr` column of a CSV file, as a run or a spreadsheet saves it."""

from __future__ import annotations

import csv
import math
from collections.abc import Iterator
from pathlib import Path

from harness.errors import InputError

MAX_BYTES = 256 * 2**20
_HEADER_WITHIN = 100


def read_rates(path: Path, by_epoch: bool = False) -> list[float]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"is past the limit of {MAX_BYTES >> 20} MiB")
        # Only the numbers matter, so a title in another encoding may come out garbled.
        with path.open(encoding="utf-8-sig", errors="replace") as lines:
            return _parse(lines, by_epoch)
    except OSError as error:
        raise InputError("file", f"{path}: {error.strerror}") from error
    except (ValueError, csv.Error) as error:
        raise InputError("file", f"{path}: {error}") from error


def _header(lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """The header's line number, separator and names. Titles above it are passed over."""
    for number, line in zip(range(1, _HEADER_WITHIN + 1), lines, strict=False):
        # The comma comes last, so that a lone `lr` column may have decimal commas.
        for separator in ";\t|,":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            names = [cell.strip().lower() for cell in cells]
            if names.count("lr") > 1:
                raise ValueError(f"line {number} has two columns named lr")
            if "lr" in names:
                return number, separator, names
    raise ValueError("has no column named lr. It must be a CSV file in UTF-8, with a header row")


def _parse(lines: Iterator[str], by_epoch: bool) -> list[float]:
    top, separator, names = _header(lines)
    counter = "epoch" if by_epoch and "epoch" in names else "step"
    rates: list[float] = []
    previous = None
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if not any(cells):
            continue
        where = f"line {top + reader.line_num}"
        if any(cells[len(names) :]):
            raise ValueError(f"{where} has more cells than the header. Is a comma a decimal mark?")
        row = dict(zip(names, cells, strict=False))
        rates.append(_number(row.get("lr", ""), f"{where}: lr"))
        if counter in names:
            count = _count(row.get(counter, ""), f"{where}: {counter}")
            if count not in ((0, 1) if previous is None else (previous + 1,)):
                raise ValueError(
                    f"{where}: {counter} is {row[counter]}, but rows must count up by one "
                    f"from 0 or 1: one row for each {'epoch' if by_epoch else 'update'}"
                )
            previous = count
    if not rates:
        raise ValueError("has no rows under its header")
    return rates


def _number(text: str, where: str) -> float:
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"{where} is {text!r}, which is not a number") from None
    if not 0 <= value < math.inf:
        raise ValueError(f"{where} is {text}, but must be finite and not negative")
    return value


def _count(text: str, where: str) -> float:
    """A whole number, in which a mark before three digits can only group thousands."""
    head, *groups = text.translate(str.maketrans(".' \u00a0\u202f", ",,,,,")).split(",")
    grouped = all(len(group) == 3 for group in groups)
    return _number(head + "".join(groups) if grouped else text, where)
