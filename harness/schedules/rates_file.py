"""Read the `lr` column of a CSV file, as a run or a spreadsheet saves it."""

from __future__ import annotations

import csv
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from harness.errors import InputError
from harness.system.files import replacing
from harness.system.sheets import Sheet, count, decimal

MAX_BYTES = 256 * 2**20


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


def write_rates(path: Path, rates: Iterable[float]) -> None:
    with replacing(path) as file:
        csv.writer(file, lineterminator="\n").writerows([("step", "lr"), *enumerate(rates)])


def _parse(lines: Iterator[str], by_epoch: bool) -> list[float]:
    sheet = Sheet.find(lines, lambda name: name == "lr")
    if sheet is None:
        raise ValueError(
            "has no column named lr. It must be a CSV file in UTF-8, with a header row"
        )
    names = [name.lower() for name in sheet.names]
    if names.count("lr") > 1:
        raise ValueError(f"line {sheet.header_line} has two columns named lr")
    counter = "epoch" if by_epoch and "epoch" in names else "step"
    rates: list[float] = []
    previous = None
    for line, cells in sheet.rows():
        where = f"line {line}"
        if any(cells[len(names) :]):
            raise ValueError(f"{where} has more cells than the header. Is a comma a decimal mark?")
        row = dict(zip(names, cells, strict=False))
        rates.append(_number(row.get("lr", ""), f"{where}: lr"))
        if counter in names:
            at = _number(row.get(counter, ""), f"{where}: {counter}", count)
            if at not in ((0, 1) if previous is None else (previous + 1,)):
                raise ValueError(
                    f"{where}: {counter} is {row[counter]}, but rows must count up by one "
                    f"from 0 or 1: one row for each {'epoch' if by_epoch else 'update'}"
                )
            previous = at
    if not rates:
        raise ValueError("has no rows under its header")
    return rates


def _number(text: str, where: str, read: Callable[[str], float] = decimal) -> float:
    try:
        value = read(text)
    except ValueError:
        raise ValueError(f"{where} is {text!r}, which is not a number") from None
    if not 0 <= value < math.inf:
        raise ValueError(f"{where} is {text}, but must be finite and not negative")
    return value
