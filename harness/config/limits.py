"""Refuse a small config that would grow without bound as it is read."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import yaml

from harness.errors import InputError

MAX_DEPTH = 32
MAX_COPIED = 5_000
"""The values that aliases may add to a file, and the interpolations that one value may take."""

_REFERENCE = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)\s*[},]")
_SHARED_LISTS = 24


def check_yaml(text: str) -> None:
    """Each alias is copied out in full, and aliases can refer to one another."""
    sizes: dict[str, int] = {}
    opened: list[tuple[str | None, int]] = []
    copied = 0
    for written, event in enumerate(yaml.parse(text, yaml.CSafeLoader)):
        is_bare = isinstance(event, yaml.SequenceStartEvent | yaml.ScalarEvent)
        if is_bare and not opened and getattr(event, "value", True):
            raise ValueError("must be a mapping: lines of `key: value`")
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in opened):
                raise ValueError(f"the alias *{event.anchor} lies inside what it stands for")
            copied += sizes.get(str(event.anchor), 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, written + copied))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[str(anchor)] = written + copied - before
        if len(opened) > MAX_DEPTH:
            raise ValueError(f"nests deeper than the limit of {MAX_DEPTH}")
        if copied > max(MAX_COPIED, _SHARED_LISTS * written):
            raise ValueError(f"its aliases copy more than the limit of {MAX_COPIED:,} values")


def check_interpolations(config: Any) -> None:
    """OmegaConf resolves a key again for each mention of it."""
    nodes: dict[tuple[str, ...], Any] = {}

    def index(place: tuple[str, ...], node: Any) -> None:
        nodes[place] = node
        for name, item in _items(node):
            index((*place, name), item)

    resolving: set[tuple[str, ...]] = set()

    @cache
    def cost(place: tuple[str, ...]) -> int:
        if len(resolving) > 4 * MAX_DEPTH:
            raise InputError(".".join(place), "lies at the end of too long a chain of ${...}")
        if place in resolving:  # OmegaConf names the circle
            return 0
        resolving.add(place)
        node = nodes.get(place)
        total = sum(cost((*place, name)) for name, _ in _items(node))
        for dots, key in _REFERENCE.findall(node) if isinstance(node, str) else ():
            start = place[: -len(dots)] if dots else ()
            total += 1 + cost((*start, *re.findall(r"[\w-]+", key)))
        resolving.remove(place)
        return total

    index((), config)
    for place, node in nodes.items():
        if isinstance(node, str) and "${" in node and cost(place) > MAX_COPIED:
            cause = f"takes more than the limit of {MAX_COPIED:,} interpolations to fill in"
            raise InputError(".".join(place), cause)


def _items(node: Any) -> list[tuple[str, Any]]:
    if isinstance(node, Mapping):
        return [(str(name), item) for name, item in node.items()]
    return [(str(i), item) for i, item in enumerate(node)] if isinstance(node, list) else []
