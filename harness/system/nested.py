"""Walk through values that are nested in lists, tuples, mappings and dataclasses."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any


def named_leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield everything in `value` that is no list, tuple or mapping, with a name for it.

    The name is `name` followed by the keys that lead to the leaf, as in `losses_0_weight`.
    """
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_leaves(item, f"{name}_{key}")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from named_leaves(item, f"{name}_{index}")
    else:
        yield name, value


def map_nested(value: Any, change: Callable[[Any], Any], where: Callable[[Any], bool]) -> Any:
    """Return a copy of `value` in which `change` has replaced each part that satisfies `where`.

    The containers are copied and keep their types. All other parts are shared with `value`.
    """
    if where(value):
        return change(value)

    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapping[key] = map_nested(item, change, where)
        return mapping

    if isinstance(value, tuple | list):
        build = getattr(value, "_make", type(value))  # a named tuple is built by `_make`
        return build(map_nested(item, change, where) for item in value)

    if is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for field in fields(value):
            item = map_nested(getattr(value, field.name), change, where)
            object.__setattr__(instance, field.name, item)  # the dataclass may be frozen
        return instance

    return value
