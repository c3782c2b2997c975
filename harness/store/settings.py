"""View a nested config as dotted keys and values, as they are typed in overrides."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_RATES_FILE_KEY = r"(optimizers\.\w+\.)?scheduler\.(.+\.)?file"
_LOCATION_KEY = re.compile(
    rf"init_from|(data\.(path|val_path|extra_val\.\w+)|{_RATES_FILE_KEY})(\.\d+)?"
)


def flatten(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key of a config with its value. `prefix` is the key of `node` itself.

    A list is one value, unless it holds mappings: then its items are keyed by their index.
    """
    if isinstance(node, list) and any(isinstance(item, Mapping) for item in node):
        node = dict(enumerate(node))
    if not isinstance(node, Mapping):
        yield prefix, node
        return
    for key, value in node.items():
        dotted_key = f"{prefix}.{key}" if prefix else str(key)
        yield from flatten(value, dotted_key)


def leaves(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """As `flatten`, but the items of every list are keyed by their index."""
    if not isinstance(node, dict | list | tuple):
        yield key, node
        return
    prefix = f"{key}." if key else ""
    children = node.items() if isinstance(node, dict) else enumerate(node)
    for name, child in children:
        yield from leaves(child, f"{prefix}{name}")


def map_leaves(node: Any, transform: Callable[[str, Any], Any], key: str = "") -> Any:
    """Return a copy of nested dicts and lists, with `transform(dotted key, leaf)` for each leaf."""
    prefix = f"{key}." if key else ""
    if isinstance(node, dict):
        return {
            name: map_leaves(child, transform, f"{prefix}{name}") for name, child in node.items()
        }
    if isinstance(node, list | tuple):
        return [map_leaves(child, transform, f"{prefix}{i}") for i, child in enumerate(node)]
    return transform(key, node)


def is_within(key: str, section: str) -> bool:
    """Return whether a dotted key is `section` itself, or lies below it."""
    return key == section or key.startswith(f"{section}.")


def is_location(key: str) -> bool:
    """Return whether a dotted key holds the path of an input: data, weights or a rates file."""
    return _LOCATION_KEY.fullmatch(key) is not None


def is_rates_file(key: str) -> bool:
    """Return whether a dotted key is a schedule's `file`."""
    return re.fullmatch(_RATES_FILE_KEY, key) is not None


def as_list(value: Any) -> list[Any]:
    """Return the items of a setting that may be one value or a list, such as `data.path`."""
    return list(value) if isinstance(value, list | tuple) else [value]


def format_value(value: Any) -> str:
    """Return a value as it is typed in an override, such as `null` or `[1,2]`."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), default=str)
