"""Small JSON files that carry their format's version."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, TypeVar

from harness.store.schema import FORMAT, Damaged, Launch, Result, refuse_newer
from harness.system.files import atomic_write, set_aside

log = logging.getLogger(__name__)

_STATUSES = ("finished", "stopped", "pruned", "diverged", "failed")
Record = TypeVar("Record", Launch, Result)


def read_json(path: Path) -> dict[str, Any] | None:
    """None if it isn't there."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        version = content.pop("format")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Damaged(path, f"is damaged ({error})") from error
    refuse_newer(path, version)
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps({"format": FORMAT, **content}, indent=2) + "\n")


def read_record(path: Path, kind: type[Record]) -> Record | None:
    if (content := read_json(path)) is None:
        return None
    known = {field.name: content[field.name] for field in fields(kind) if field.name in content}
    for field in fields(kind):
        usual = field.default_factory() if callable(field.default_factory) else field.default
        is_typed = isinstance(usual, int | str | list | dict)
        if is_typed and not isinstance(known.get(field.name, usual), type(usual)):
            raise Damaged(path, f"is damaged (its {field.name} is of the wrong kind)")
    if kind is Result and known.get("status") not in _STATUSES:
        raise Damaged(path, "is damaged (it has no status)")
    return kind(**known)


def record_or(path: Path, default: Record) -> Record:
    """A run can go on without its records, so a damaged one counts as missing."""
    try:
        return read_record(path, type(default)) or default
    except Damaged:
        return default


def write_record(path: Path, record: Record) -> None:
    try:
        read_record(path, type(record))
    except Damaged as error:
        log.warning("%s. It is kept as %s, and written anew", error, set_aside(path).name)
    write_json(path, _strict(asdict(record)))


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity: they are written as null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
