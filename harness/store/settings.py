"""A config as dotted keys."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

_LOCATION = re.compile(r"init_from|data\.(path|val_path|extra_val\.\w+)|scheduler\.(.+\.)?file")


def flatten(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys and their values. A list is one value, unless it holds mappings."""
    if isinstance(node, list) and any(isinstance(item, Mapping) for item in node):
        node = dict(enumerate(node))
    if not isinstance(node, Mapping):
        yield prefix, node
        return
    for key, value in node.items():
        yield from flatten(value, f"{prefix}.{key}" if prefix else str(key))


def is_location(key: str) -> bool:
    """Whether the key says where an input is."""
    return _LOCATION.fullmatch(key) is not None


def format_value(value: Any) -> str:
    """A value as it is typed in an override."""
    return (
        value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
    )
