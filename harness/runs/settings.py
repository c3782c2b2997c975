"""Which settings decide a run's result, and how two configs differ."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

HARMLESS = (
    "trainer.stop_at",
    "trainer.checkpoint_every",
    "trainer.checkpoint_minutes",
    "trainer.keep_checkpoints",
    "trainer.log_grad_norm",
    "trainer.device",
    "trainer.threads",
    "data.workers",
    "hooks.progress",
    "hooks.tensorboard",
    "sweep",
)
"""Settings that may change on resume. The device and the thread count move only the rounding."""


def flatten(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys and their values. A list is one value, unless it holds mappings."""
    if isinstance(node, list) and any(isinstance(item, Mapping) for item in node):
        node = dict(enumerate(node))
    if not isinstance(node, Mapping):
        yield prefix, node
        return
    for key, value in node.items():
        yield from flatten(value, f"{prefix}.{key}" if prefix else str(key))


def under(key: str, prefixes: Iterable[str]) -> bool:
    return any(key == prefix or key.startswith(f"{prefix}.") for prefix in prefixes)


def is_location(key: str) -> bool:
    """Whether the key says where an input is."""
    return key in ("data.path", "init_from") or (
        key.startswith("scheduler.") and key.endswith(".file")
    )


def decisive(config: Mapping[str, Any], but: Iterable[str] = ()) -> dict[str, Any]:
    """The settings that affect the result. Null is the same as absent."""
    skipped = (*HARMLESS, *but)
    return {k: v for k, v in flatten(config) if v is not None and not under(k, skipped)}


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    before, after = decisive(old), decisive(new)
    pairs = {key: (before.get(key), after.get(key)) for key in {**before, **after}}
    return {
        key: pair for key, pair in pairs.items() if pair[0] != pair[1] and not _moved(key, pair)
    }


def _moved(key: str, pair: tuple[Any, Any]) -> bool:
    """Data and rates files may move, since their content is compared instead."""
    return key == "data.path" or (is_location(key) and key != "init_from" and None not in pair)


def digest(config: Mapping[str, Any], but: Iterable[str] = ()) -> str:
    """A short name for the decisive settings, in which 1e3 and 1000 are alike."""
    text = json.dumps(decisive(config, but), sort_keys=True, default=str)
    canonical = json.dumps(json.loads(text, parse_float=_whole_as_int))
    return hashlib.sha256(canonical.encode()).hexdigest()[:10]


def shown(value: Any) -> str:
    """A value as it is typed in an override."""
    return (
        value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
    )


def _whole_as_int(text: str) -> float:
    value = float(text)
    return int(value) if value.is_integer() else value
