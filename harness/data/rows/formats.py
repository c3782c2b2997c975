"""Read one file of rows, with its text exactly as it is written, or say why that fails."""

from __future__ import annotations

import glob
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness.data.rows.json_rows import read_json_rows
from harness.data.rows.locations import EXPECTED, choose_split, file_format
from harness.errors import InputError, describe_error

Cells = dict[str, Any]
"""A row's values, by the names of their columns."""

UNNAMED = "unnamed column "
"""With its number, this stands for the name of a column that has none in a CSV file's header."""

_SEPARATORS = (",", ";", "\t", "|")
_ROWS_PER_BATCH = 100
_MAX_CAUSE_LENGTH = 300


def read_file(file: Path) -> Iterator[tuple[int, Cells]]:
    """Yield each row of a file or a saved data set, with its number.

    A CSV file's cells are all text, and its rows are numbered as a spreadsheet shows them.
    """
    kind = file_format(file)
    try:
        rows = read_json_rows(file) if kind == "json" else _read_with_datasets(file, kind)
        numbered_rows = enumerate(rows, 1)
        yield from _under_header(file, numbered_rows) if kind == "csv" else numbered_rows
    except InputError:
        raise
    except Exception as error:
        raise InputError("", f"{file}{_explain(file, kind, error)}") from error


def load_from_hub(name: str, part: str) -> Any:
    """Return the split that serves as `part` of the data set `owner/name[:subset]`."""
    import datasets

    repository, _, subset = name.partition(":")
    try:
        with _quiet_datasets():
            splits = datasets.load_dataset(repository, subset or None)
    except Exception as error:
        cause = describe_error(error)[:_MAX_CAUSE_LENGTH]
        raise InputError("", f"{name} is no file, nor could the hub give it ({cause})") from error
    return splits[choose_split(name, list(splits), part)]


def rows_of(dataset: Any) -> Iterator[Cells]:
    """Yield a data set's rows. Where it names the classes of a column, the cells are the names."""
    from datasets import ClassLabel

    class_names = {}
    for column, feature in dataset.features.items():
        if isinstance(feature, ClassLabel):
            class_names[column] = dict(enumerate(feature.names))
    for batch in dataset.with_format(None).iter(_ROWS_PER_BATCH):
        for column, names in class_names.items():
            batch[column] = [names.get(index) for index in batch[column]]
        columns = [column.strip() for column in batch]
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(columns, values, strict=True))


def is_blank(cell: Any) -> bool:
    """Return whether a cell is null, or is text with nothing to see in it."""
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _read_with_datasets(file: Path, kind: str) -> Iterator[Cells]:
    # The cache of `datasets` goes by a file's time and not its content, so it is not kept.
    with TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        with _quiet_datasets():
            dataset = _load(file, kind, cache)
        yield from rows_of(dataset)


def _load(file: Path, kind: str, cache: str) -> Any:
    """Unlike `load_dataset`, these calls send nothing over the network."""
    from datasets import Dataset

    pattern = glob.escape(str(file))
    if kind == "saved":
        return Dataset.load_from_disk(str(file))
    if kind == "arrow":
        return Dataset.from_file(str(file))
    if kind == "parquet":
        return Dataset.from_parquet(pattern, cache_dir=cache)
    return _load_csv(file, pattern, cache)


def _load_csv(file: Path, pattern: str, cache: str) -> Any:
    """Read the header as a row, and every cell as text, so that `007` and `None` stay as typed."""
    import pandas
    from datasets import Dataset, Features, Value

    widths = {}
    for separator in _SEPARATORS:
        widths[separator] = len(pandas.read_csv(file, sep=separator, nrows=0).columns)
    separator = max(widths, key=widths.__getitem__)
    names = [str(index) for index in range(widths[separator])]
    return Dataset.from_csv(
        pattern,
        cache_dir=cache,
        features=Features(dict.fromkeys(names, Value("string"))),
        sep=separator,
        names=names,
        header=None,
        na_filter=False,
        skip_blank_lines=False,
        chunksize=2**31 - 1,  # pandas lets a row with too many cells pass at a chunk's start
    )


def _under_header(file: Path, rows: Iterator[tuple[int, Cells]]) -> Iterator[tuple[int, Cells]]:
    """Name each row's cells after those of the first row that is not blank."""
    header: list[str] = []
    columns: list[str] = []
    for number, cells in rows:
        stripped = [cell.strip().lstrip("\ufeff") for cell in cells.values()]
        if not any(stripped) or stripped == header:  # files that were joined repeat their header
            continue
        if header:
            yield number, dict(zip(columns, cells.values(), strict=True))
            continue
        header = stripped
        columns = [name or f"{UNNAMED}{index}" for index, name in enumerate(header, 1)]
        for name in columns:
            if columns.count(name) > 1:
                raise InputError("", f"{file}, row {number}: the header has {name!r} twice")


def _explain(file: Path, kind: str, error: BaseException) -> str:
    """Return the rest of a message that begins with the name of a file that could not be read."""
    while error.__cause__:
        error = error.__cause__
    if isinstance(error, OSError) and error.strerror:
        return f": {error.strerror}"
    if kind in ("json", "csv"):
        with suppress(Exception):  # the file may not even unpack
            fault = _find_bad_text(file)
            if fault:
                return fault
    cause = describe_error(error)[:_MAX_CAUSE_LENGTH]
    if kind == "csv":
        return f": could not be read as CSV with a header in its first row ({cause})"
    return f": could not be read ({cause}). It should be {EXPECTED}"


def _find_bad_text(file: Path) -> str | None:
    """A decoder counts bytes from the start of a block, so the line is found here."""
    import fsspec

    with fsspec.open(str(file), compression="infer") as stream:
        content = stream.read()
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        number = content.count(b"\n", 0, error.start) + 1
        return f", line {number}: is not UTF-8 text. Save the file as UTF-8"
    if not text.strip():
        return ": is empty"
    return None


@contextmanager
def _quiet_datasets() -> Iterator[None]:
    import datasets

    verbosity = datasets.logging.get_verbosity()
    had_bars = datasets.is_progress_bar_enabled()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        datasets.logging.set_verbosity(verbosity)
        if had_bars:
            datasets.enable_progress_bars()
