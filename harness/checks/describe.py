"""Plain data that stands for the arguments of `fit`, so that a change is noticed on resume."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from harness.data.source import Source
from harness.engine.hook import Hook
from harness.engine.task import Task
from harness.engine.trainer import Trainer
from harness.schedules import Schedule
from harness.schedules.fields import numeric_fields
from harness.store.schema import REPORTS_ONLY

_FINGERPRINTED = ("train", "val", "test")
_CHOICE_OF_KERNEL = ("fused", "foreach", "capturable")


def describe_arguments(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): describe_arguments(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe_arguments(item) for item in value]
    if isinstance(value, partial):
        return {**describe_arguments(value.func), **describe_arguments(value.keywords)}
    if hasattr(value, "__float__") and not getattr(value, "ndim", 0):
        return float(value)
    name = getattr(value, "__name__", type(value).__name__)
    return {"class": name, **describe_arguments(_settings(value))}


def _settings(value: Any) -> Mapping[str, Any]:
    """Those that can be told from state. Of any other object only the class is known."""
    if isinstance(value, Schedule | Trainer | Source | Task) and is_dataclass(value):
        own = {
            f.name: getattr(value, f.name) for f in fields(value) if f.name not in _FINGERPRINTED
        }
        if isinstance(value, Source) and value.extra_val:
            own["extra_val"] = list(value.extra_val)
        return own | getattr(value, "_harness_settings", {})
    if isinstance(value, Hook) and value.reports_only:
        return {REPORTS_ONLY: True}
    if isinstance(value, Hook) and type(value).__module__.startswith("harness."):
        return {key: item for key, item in vars(value).items() if not key.startswith("_")}
    if not isinstance(value, Optimizer):
        return {}
    arguments = {"beta1", "beta2", *inspect.signature(type(value)).parameters}
    shared = _options(value.defaults, arguments)
    groups = {}
    for i, group in enumerate(value.param_groups):
        # A scheduled field changes as the run goes on, and its scale does not.
        scales = {key: item for key, item in group.items() if key.endswith("_scale")}
        own = _options(group, {key for key in arguments if f"{key}_scale" not in scales})
        groups[i] = {key: item for key, item in own.items() if item != shared.get(key)}
        groups[i] |= {key: item for key, item in scales.items() if item != 1}
    # False counts as absent, so that a flag that a later torch adds is no change.
    return {**{key: item for key, item in shared.items() if item is not False}, "groups": groups}


def _options(group: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
    flags = {key: item for key, item in group.items() if isinstance(item, bool | str)}
    found = {**flags, **numeric_fields(group)}
    return {
        key: item for key, item in found.items() if key in keys and key not in _CHOICE_OF_KERNEL
    }
