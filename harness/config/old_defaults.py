"""A folder goes on with the defaults that it began with. This puts them back in their places.

Those places are the shipped options and the Python classes. Whatever the user sets, in an override,
an experiment or an option of their own, is merged later, and so wins as it always did.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar

from omegaconf import DictConfig, OmegaConf

from harness.store.migrate import UNSET, ChangedDefault, changed_defaults
from harness.store.schema import Config, defaults_format

T = TypeVar("T")


def restore_option(option: DictConfig, package: str, changes: Iterable[ChangedDefault]) -> None:
    """Give the content of an option's file its old values, in place.

    `package` is the section that the file's keys go into, and is empty for a global file.
    """
    for change in changes:
        key = change.key.removeprefix(f"{package}.")
        if change.old is not UNSET:
            OmegaConf.update(option, key, change.old, merge=False)
            continue
        parent_key, _, name = key.rpartition(".")
        OmegaConf.select(option, parent_key).pop(name)


def with_old_defaults(section: str, instance: T, config: Config, only_arguments: bool = False) -> T:
    """Return a section's object, with the old default in each changed field that was left None.

    `only_arguments` passes over the fields that no caller can set, which no older folder stored.
    """
    passed_over = _internal_fields(instance) if only_arguments else []
    old_values: dict[str, Any] = {}
    for change in changed_defaults(defaults_format(config)):
        change_section, _, field = change.key.partition(".")
        applies = change.in_classes and change_section == section and field not in passed_over
        if applies and hasattr(instance, field) and getattr(instance, field) is None:
            old_values[field] = change.old
    if not old_values:
        return instance
    instance = copy.copy(instance)  # it may be the user's
    for field, value in old_values.items():
        object.__setattr__(instance, field, value)  # the dataclass may be frozen
    return instance


def old_default(key: str, config: Config) -> Any:
    """Return what a key that is null stood for when this config's folder began, or else None."""
    for change in changed_defaults(defaults_format(config)):
        if change.in_classes and change.key == key:
            return change.old
    return None


def _internal_fields(instance: object) -> list[str]:
    if not dataclasses.is_dataclass(instance):
        return []
    return [field.name for field in dataclasses.fields(instance) if not field.init]
