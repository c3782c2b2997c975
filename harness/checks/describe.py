"""Describe the arguments of `fit` as plain data, which serves as the run's config.

A later call is compared with it, so that a changed setting is noticed on resume.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from harness.checks.optimizer import argument_names
from harness.checks.ownership import is_ours
from harness.data import Datasets, Loaders
from harness.data.source import Source
from harness.engine.hook import Hook
from harness.engine.task import Task
from harness.engine.trainer import Trainer
from harness.optim.extra import ExtraOptimizer
from harness.redaction import is_secret, remember
from harness.schedules import Schedule
from harness.schedules.fields import numeric_fields
from harness.store.schema import REPORTS_ONLY

_DATASET_FIELDS = ("train", "val", "test")
"""These are compared by their fingerprint instead."""
_SAMPLER_FIELDS = ("sampler", "batch_sampler")
"""One that is a list of indices is in the fingerprint too."""
_KERNEL_CHOICES = ("fused", "foreach", "capturable")
"""These may change with the device, and don't change the update."""


def describe_arguments(value: Any) -> Any:
    """Return plain data for `value`. An object becomes its class's name and its settings."""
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
    if hasattr(value, "__float__") and not getattr(value, "ndim", 0):  # NumPy's or torch's scalar
        return float(value)
    for key, attribute in getattr(value, "__dict__", {}).items():
        if is_secret(key, attribute):  # it is not described, but an error may quote it
            remember(attribute)
    name = getattr(value, "__name__", type(value).__name__)
    return {"class": name, **describe_arguments(_settings(value))}


def _settings(value: Any) -> Mapping[str, Any]:
    """Return an object's settings, where they can be told from its state, and otherwise none."""
    if isinstance(value, Schedule | Trainer | Source | Task) and is_dataclass(value):
        return _dataclass_settings(value)
    if isinstance(value, ExtraOptimizer):
        loss = getattr(value.loss, "__name__", value.loss)  # a method, or its name
        return {**vars(value), "loss": loss}
    if isinstance(value, Hook) and value.reports_only:
        return {REPORTS_ONLY: True}
    if isinstance(value, Hook) and is_ours(type(value)):
        return {key: item for key, item in vars(value).items() if not key.startswith("_")}
    if isinstance(value, Optimizer):
        return _optimizer_settings(value)
    return {}


def _dataclass_settings(value: Any) -> dict[str, Any]:
    if isinstance(value, Loaders):
        return _dataclass_settings(value.datasets)
    settings: dict[str, Any] = {}
    for field in fields(value):
        is_internal = isinstance(value, Datasets) and field.name.startswith("_") and not field.init
        if field.name in _SAMPLER_FIELDS and isinstance(getattr(value, field.name), Sequence):
            settings[field.name] = "a list"
        elif field.name not in _DATASET_FIELDS and not is_internal:
            settings[field.name] = getattr(value, field.name)
    if isinstance(value, Source) and value.extra_val:
        settings["extra_val"] = list(value.extra_val)  # the names of the sets
    return settings


def _optimizer_settings(optimizer: Optimizer) -> dict[str, Any]:
    """Return the optimizer's defaults, and under `groups` how each group differs from them."""
    names = {"beta1", "beta2", *argument_names(optimizer)}
    defaults = _plain_options(optimizer.defaults, names)
    groups = {}
    for index, group in enumerate(optimizer.param_groups):
        # A scheduled setting changes as the run goes on, and its scale does not.
        scales = {key: value for key, value in group.items() if key.endswith("_scale")}
        unscheduled = _plain_options(group, {n for n in names if f"{n}_scale" not in scales})
        groups[index] = {k: value for k, value in unscheduled.items() if value != defaults.get(k)}
        groups[index].update({key: scale for key, scale in scales.items() if scale != 1})
    # False counts as absent, so that a flag that a later torch adds is no change.
    settings = {key: value for key, value in defaults.items() if value is not False}
    return {**settings, "groups": groups}


def _plain_options(group: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    options: dict[str, Any] = {k: v for k, v in group.items() if isinstance(v, bool | str)}
    options.update(numeric_fields(group))
    return {k: value for k, value in options.items() if k in names and k not in _KERNEL_CHOICES}
