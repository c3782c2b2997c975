"""A config as dotted keys."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any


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
    return key in ("data.path", "init_from") or (
        key.startswith("scheduler.") and key.endswith(".file")
    )


def shown(value: Any) -> str:
    """A value as it is typed in an override."""
    return (
        value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
    )
