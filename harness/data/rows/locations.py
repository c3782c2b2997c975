"""Work out which files, or which data set of the hub, a path in the settings stands for."""

from __future__ import annotations

import glob
import logging
import re
from collections.abc import Collection
from pathlib import Path

from harness.data.paths import check_path
from harness.errors import InputError, join_names

log = logging.getLogger(__name__)

EXPECTED = "a JSON Lines, JSON, CSV or Parquet file, a folder of them, or a data set on the hub"

_FORMATS = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zip")
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?")
_SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("validation", "valid", "val", "dev", "test"),
}
"""The names of the splits that may serve as each part, with the best first."""


def is_hub_name(text: str) -> bool:
    """Return whether `text` is `owner/name` or `owner/name:subset`, and is no path from here."""
    if not _HUB_NAME.fullmatch(text) or _suffix(Path(text)) in _FORMATS:
        return False
    return not Path(text).parent.exists()


def file_format(path: Path) -> str:
    """Return `saved` for a folder of `save_to_disk`, or else the format that the name gives."""
    if path.is_dir():
        return "saved"
    if _suffix(path) in _SPREADSHEETS:
        raise InputError("", f"{path} is a spreadsheet's own file. Save it as CSV, in UTF-8")
    return _FORMATS.get(_suffix(path), "json")


def find_files(location: str | Path | None, part: str) -> list[Path]:
    """Return the files and saved data sets that a file, a folder or a pattern stands for.

    Of a folder with several splits, those are the ones that can serve as `part`.
    """
    if location is not None and not Path(location).expanduser().exists():
        matches = sorted(glob.glob(str(Path(location).expanduser()), recursive=True))  # noqa: PTH207
        if matches:
            return [file for match in matches for file in find_files(match, part)]
    path = check_path("", location, EXPECTED)
    if path.is_file() or (path / "state.json").is_file():
        return [path]
    if (path / "dataset_dict.json").is_file():
        splits = sorted(file.parent.name for file in path.glob("*/state.json"))
        return [path / choose_split(str(path), splits, part)]
    return _files_in_folder(path, part)


def choose_split(location: str, splits: Collection[str], part: str) -> str:
    """Return which of a data set's `splits` serves as `part`, which is `train` or `val`."""
    if len(splits) == 1:
        return next(iter(splits))
    fitting = [name for name in _SPLIT_NAMES[part] if name in splits]
    if not fitting:
        wanted = _SPLIT_NAMES[part][0]
        raise InputError("", f"{location} has no split called {wanted}, but {join_names(splits)}")
    others = join_names(name for name in splits if name != fitting[0])
    advice = ". To validate on its own split, give it as data.val_path too" * (part == "train")
    log.info("%s: reading the split %s, and not %s%s", location, fitting[0], others, advice)
    return fitting[0]


def _files_in_folder(folder: Path, part: str) -> list[Path]:
    """Names such as `test.csv` or `train/0.parquet` divide a folder into splits."""
    split_names = {*_SPLIT_NAMES["train"], *_SPLIT_NAMES["val"]}
    by_split: dict[str, list[Path]] = {}
    for file in sorted(folder.rglob("*")):
        relative = file.relative_to(folder)
        is_hidden = any(name.startswith((".", "__")) for name in relative.parts)
        if is_hidden or not file.is_file() or _suffix(file) not in _FORMATS:
            continue
        words = re.findall("[a-z]+", str(relative).lower())
        split = next((word for word in words if word in split_names), "the other files")
        by_split.setdefault(split, []).append(file)
    if not by_split:
        raise InputError("", f"{folder} has no file of rows. It should be {EXPECTED}")
    return by_split[choose_split(str(folder), by_split, part)]


def _suffix(path: Path) -> str:
    """Return the ending of a file's name, before that of any compression."""
    if path.suffix.lower() in _COMPRESSIONS:
        path = path.with_suffix("")
    return path.suffix.lower()
