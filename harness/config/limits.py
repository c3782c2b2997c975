"""These checks refuse a small config that would grow without bound as it is read."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import yaml

from harness.errors import InputError

MAX_DEPTH = 32
"""How deeply lists and mappings may nest."""
MAX_COPIED = 5_000
"""How many values aliases may add to a file, and how many interpolations one value may take."""

# Aliases may exceed MAX_COPIED in a large file, as when several keys share one long list.
_MAX_COPIES_PER_VALUE = 24
_MAX_CHAIN = 4 * MAX_DEPTH

# This matches ${a.b}, ${..a} and ${oc.select:a,default}, and captures the leading dots and the key.
_INTERPOLATION = re.compile(r"\$\{\s*(?:oc\.select:\s*)?(\.*)([\w.\[\]-]+)\s*[},]")

KeyPath = tuple[str, ...]


def check_yaml(text: str) -> None:
    """Raise ValueError unless YAML text is a mapping of bounded depth and size.

    Loading copies each alias out in full, and aliases can refer to one another. So the copies are
    counted from the parser's events, before anything is built.
    """
    anchor_sizes: dict[str, int] = {}
    open_collections: list[tuple[str | None, int]] = []  # each one's anchor, and where it began
    num_copied = 0
    for num_written, event in enumerate(yaml.parse(text, yaml.CSafeLoader)):
        if not open_collections and _starts_list_or_scalar(event):
            raise ValueError("must be a mapping: lines of `key: value`")
        position = num_written + num_copied
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_collections):
                raise ValueError(f"the alias *{event.anchor} lies inside what it stands for")
            num_copied += anchor_sizes.get(str(event.anchor), 0)
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, position))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            anchor_sizes[str(anchor)] = position - start
        if len(open_collections) > MAX_DEPTH:
            raise ValueError(f"nests deeper than the limit of {MAX_DEPTH}")
        if num_copied > max(MAX_COPIED, _MAX_COPIES_PER_VALUE * num_written):
            raise ValueError(f"its aliases copy more than the limit of {MAX_COPIED:,} values")


def _starts_list_or_scalar(event: yaml.Event) -> bool:
    if isinstance(event, yaml.ScalarEvent):
        return bool(event.value)  # an empty document is parsed as an empty scalar
    return isinstance(event, yaml.SequenceStartEvent)


def check_interpolations(config: Any) -> None:
    """Refuse a plain, unresolved config if a value in it takes too many `${...}` to fill in.

    OmegaConf resolves a key again for each mention of it, so the work can grow exponentially.
    """
    counter = _InterpolationCounter(config)
    for path, node in counter.nodes.items():
        if isinstance(node, str) and "${" in node and counter.count(path) > MAX_COPIED:
            cause = f"takes more than the limit of {MAX_COPIED:,} interpolations to fill in"
            raise InputError(".".join(path), cause)


class _InterpolationCounter:
    """Counts the lookups that resolving a key would take, while visiting each key only once."""

    def __init__(self, config: Any) -> None:
        self.nodes: dict[KeyPath, Any] = {}
        self._counts: dict[KeyPath, int] = {}
        self._in_progress: set[KeyPath] = set()
        self._index((), config)

    def count(self, path: KeyPath) -> int:
        if path in self._counts:
            return self._counts[path]
        if len(self._in_progress) > _MAX_CHAIN:
            raise InputError(".".join(path), "lies at the end of too long a chain of ${...}")
        if path in self._in_progress:  # a cycle, which OmegaConf will report by name
            return 0
        self._in_progress.add(path)
        node = self.nodes.get(path)
        total = sum(self.count((*path, name)) for name, _ in _children(node))
        if isinstance(node, str):
            for dots, key in _INTERPOLATION.findall(node):
                start = path[: -len(dots)] if dots else ()  # each dot goes up a level
                total += 1 + self.count((*start, *re.findall(r"[\w-]+", key)))
        self._in_progress.remove(path)
        self._counts[path] = total
        return total

    def _index(self, path: KeyPath, node: Any) -> None:
        self.nodes[path] = node
        for name, child in _children(node):
            self._index((*path, name), child)


def _children(node: Any) -> list[tuple[str, Any]]:
    if isinstance(node, Mapping):
        return [(str(name), child) for name, child in node.items()]
    if isinstance(node, list):
        return [(str(index), child) for index, child in enumerate(node)]
    return []
