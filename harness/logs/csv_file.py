"""Read a log in CSV, as scripts, spreadsheets, TensorBoard and W&B save it."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from harness.logs import names
from harness.logs.table import Column, Log
from harness.system.sheets import Sheet

_SEPARATOR = re.compile(r"[,;|\t]")
_PLAIN_NAME = re.compile(r"[a-z_][\w/.-]*", re.ASCII)
_BLANKS = ("", "NA")  # Keras and R write NA where they have no value
_MAX_WORDS_IN_RATE_HEADER = 3
"""A longer line that mentions the rate is taken for a title."""


def read_csv(path: Path, named_columns: Collection[str] = ()) -> Log:
    """Read a CSV file. Its header is known by one of `named_columns`, or by a usual name."""
    lower_names = {name.lower() for name in named_columns}
    # Only the numbers matter, so a title in another encoding may come out garbled.
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        sheet = Sheet.find(
            lines,
            lambda name: name in lower_names,
            lambda name: name == "lr",
            _is_counter_header,
            _is_rate_header,
            lambda name: bool(_PLAIN_NAME.fullmatch(name)),  # so that a refusal can list them
        )
        if sheet is None:
            raise ValueError(
                "has no column named lr or step. It must be a CSV file with a header row or JSON "
                "Lines, in UTF-8, or else a trainer_state.json or an event file"
            )
        return _read_rows(sheet)


def _read_rows(sheet: Sheet) -> Log:
    columns = [Column(name) for name in sheet.names]
    rows = []
    for line, cells in sheet.rows():
        if cells == sheet.names:  # a resumed run wrote its header again
            continue
        if any(cells[len(columns) :]):
            raise ValueError(
                f"line {line} has more cells than the header. Is a comma a decimal mark?"
            )
        rows.append(line)
        for column, cell in zip(columns, cells, strict=False):
            if cell not in _BLANKS:
                column.rows.append(line)
                column.cells.append(cell)
    return Log("csv", columns, rows)


def _is_counter_header(name: str) -> bool:
    if _SEPARATOR.search(name):  # the line was split at the wrong separator
        return False
    if names.words(name) in names.EPOCH_NAMES:
        return True
    return any(names.is_step(name, step_name) for step_name in names.STEP_NAMES)


def _is_rate_header(name: str) -> bool:
    if _SEPARATOR.search(name):  # the line was split at the wrong separator
        return False
    is_short = len(names.words(name).split()) <= _MAX_WORDS_IN_RATE_HEADER
    return is_short and (names.is_rate(name) or names.is_unnamed(name))
