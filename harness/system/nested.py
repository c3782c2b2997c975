"""Tensors inside lists, tuples, dicts and dataclasses."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any


def named_leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Whatever is no list, tuple or mapping, each under a name made of its keys."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from named_leaves(item, f"{name}_{key}")
    else:
        yield name, value


def map_nested(value: Any, change: Callable[[Any], Any], wanted: Callable[[Any], bool]) -> Any:
    """A copy of the containers, in which each part that is `wanted` is changed."""
    if wanted(value):
        return change(value)
    if isinstance(value, Mapping):
        result = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            result[key] = map_nested(item, change, wanted)
        return result
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(map_nested(v, change, wanted) for v in value)
    if is_dataclass(value) and not isinstance(value, type):
        twin = copy.copy(value)
        for field in fields(value):
            object.__setattr__(
                twin, field.name, map_nested(getattr(value, field.name), change, wanted)
            )
        return twin
    return value
