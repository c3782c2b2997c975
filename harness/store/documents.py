"""Read and write small JSON files that carry the version of their format.

A record is such a file whose keys are the fields of a dataclass: `Launch` or `Result`.
"""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Mapping
from dataclasses import Field, asdict, fields
from pathlib import Path
from typing import Any, TypeVar

from harness.store.schema import FORMAT, Damaged, Launch, Result, refuse_newer
from harness.system.files import atomic_write, set_aside

log = logging.getLogger(__name__)

_STATUSES = ("finished", "stopped", "pruned", "diverged", "failed")
Record = TypeVar("Record", Launch, Result)


def read_json(path: Path) -> dict[str, Any] | None:
    """Return what `write_json` was given, or None if there is no such file.

    A file that can't be read raises `Damaged`, and one of a newer format is refused.
    """
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = content.pop("format")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(path, f"is damaged ({error})") from error
    refuse_newer(path, version)
    return content


def format_of(path: Path) -> int | None:
    """Return the version that a file was written in, or None if it is missing or damaged."""
    try:
        return int(json.loads(path.read_bytes())["format"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write `content` atomically, with the format's version under the key `format`."""
    with atomic_write(path) as file:
        file.write(json.dumps({"format": FORMAT, **content}, indent=2) + "\n")


def read_record(path: Path, kind: type[Record]) -> Record | None:
    """Return the record in a file, or None if there is no such file. Unknown keys are ignored."""
    content = read_json(path)
    if content is None:
        return None
    values = {}
    for field in fields(kind):
        if field.name not in content:
            continue
        if not _has_type_of_default(content[field.name], field):
            raise Damaged(path, f"is damaged (its {field.name} is of the wrong kind)")
        values[field.name] = content[field.name]
    if kind is Result and values.get("status") not in _STATUSES:
        raise Damaged(path, "is damaged (it has no status)")
    return kind(**values)


def record_or(path: Path, default: Record) -> Record:
    """Return the record in a file, or `default` if the file is missing or damaged.

    A run can go on without its records, so damage is no reason to refuse it.
    """
    try:
        return read_record(path, type(default)) or default
    except Damaged:
        return default


def write_record(path: Path, record: Record) -> None:
    """Write a record. A damaged file in its place is kept under another name, with a warning."""
    try:
        read_record(path, type(record))
    except Damaged as error:
        backup = set_aside(path)
        log.warning("%s. It is kept as %s, and written anew", error, backup.name)
    write_json(path, replace_non_finite(asdict(record)))


def _has_type_of_default(value: Any, field: Field[Any]) -> bool:
    """Check a value against its field's default, if that is an int, a string, a list or a dict."""
    default = field.default
    if callable(field.default_factory):
        default = field.default_factory()
    if not isinstance(default, int | str | list | dict):
        return True
    return isinstance(value, type(default))


def replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None, also in nested dicts."""
    if isinstance(value, dict):
        return {key: replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
