"""Read a log in JSON: an object on each line, a list of objects, or a trainer_state.json."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from harness.logs.table import Cell, Log, collect_columns
from harness.logs.trainer import as_trainer_log

_JSON_START = re.compile(r'[\s\[]*\{\s*["}]')
_SNIFFED_CHARACTERS = 1000
_NOT_SPACE = re.compile(r"\S")


def is_json(path: Path) -> bool:
    """Return whether a file is JSON by its name, or by its start, as many a log.txt is."""
    if path.suffix.lower() in (".json", ".jsonl"):
        return True
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return bool(_JSON_START.match(file.read(_SNIFFED_CHARACTERS)))


def read_json(path: Path) -> Log:
    """Read a file for which `is_json` holds."""
    documents = _documents(path.read_text(encoding="utf-8-sig", errors="replace"))
    line, first = next(documents, (1, {}))
    if isinstance(first, dict) and "log_history" in first:
        log = _read_list(first["log_history"])
        # The key came with transformers 4.50, and the mended rate with the release after it.
        return as_trainer_log(log, logs_next_rate="best_global_step" not in first)
    if isinstance(first, list):
        if next(documents, None):
            raise ValueError(f"line {line} is a list, where each line must be an object")
        return _read_list(first)
    columns, rows = collect_columns(_records(chain([(line, first)], documents), "line"))
    return Log("json", columns, rows)


def _read_list(entries: object) -> Log:
    if not isinstance(entries, list):
        raise ValueError("its log_history is not a list")
    columns, rows = collect_columns(_records(enumerate(entries, start=1), "entry"))
    return Log("json", columns, rows, row_word="entry")


def _documents(text: str) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value in the text with its line, but for a last line that was cut short."""
    decoder = json.JSONDecoder()
    line = 1
    start = 0
    end = 0
    while True:
        match = _NOT_SPACE.search(text, end)
        if match is None:
            return
        line += text.count("\n", start, match.start())
        start = match.start()
        try:
            document, end_of_document = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            is_being_written = end > 0 and text.find("\n", start) < 0
            if is_being_written:
                return
            # The decoder notices that a line was cut short only on the next one.
            bad_line = line if end > 0 else error.lineno
            raise ValueError(f"line {bad_line} is not JSON: {error.msg}") from error
        end = end_of_document
        yield line, document


def _records(
    documents: Iterable[tuple[int, Any]], row_word: str
) -> Iterator[tuple[int, dict[str, Cell]]]:
    previous_row = 0
    for row, document in documents:
        if not isinstance(document, dict):
            raise ValueError(f"{row_word} {row} is not a JSON object")
        if row == previous_row:
            raise ValueError(f"{row_word} {row} holds several objects")
        previous_row = row
        record: dict[str, Cell] = {}
        _add_cells(record, "", document.items())
        yield row, record


def _add_cells(record: dict[str, Cell], prefix: str, items: Iterable[tuple[Any, Any]]) -> None:
    """Add each value under its path, so that `{"val": {"loss": 2}}` fills the column `val/loss`."""
    for key, value in items:
        name = f"{prefix}{key}"
        if isinstance(value, dict):
            _add_cells(record, f"{name}/", value.items())
        elif isinstance(value, list):  # such as a rate for each parameter group
            _add_cells(record, f"{name}/", enumerate(value))
        elif value is not None and value != "" and not isinstance(value, bool):
            record[name] = value
