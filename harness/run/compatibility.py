"""Decide whether a folder may be trained in with given settings."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from harness.config.plan import Plan
from harness.errors import InputError
from harness.store.changes import MEMORY_KEYS, can_branch, differences
from harness.store.folder import RunFolder
from harness.store.schema import Config, Result
from harness.store.settings import format_value
from harness.store.sweep import SweepFolder
from harness.system.shell import harness_command, short_path

log = logging.getLogger(__name__)

_MOST_CHANGES_SHOWN = 6

_Changes = Mapping[str, tuple[Any, Any]]
"""The old and the new value of each key that differs."""


def check_folder(folder: RunFolder, plan: Plan, overrides: Sequence[str]) -> None:
    """Refuse a folder unless it is free, or holds this very run."""
    if SweepFolder(folder.path).exists():
        raise InputError(folder.path, "holds a sweep. Use another folder for a single run")
    if folder.path.exists() and not folder.path.is_dir():
        raise InputError(folder.path, "is a file, and a run needs a folder")
    in_the_way = folder.foreign_files()
    if in_the_way:
        cause = "is not a run's, and would be overwritten. Use another folder"
        raise InputError(in_the_way[0], cause)
    if not folder.is_blank():
        refuse_changes(folder, folder.config(), plan.config, overrides)


def earlier_result(folder: RunFolder, plan: Plan) -> Result | None:
    """Return the folder's result, if its run is over. The data is left to be checked."""
    result = folder.result()
    if not result.over:
        return None
    refuse_changed_inputs(result.inputs, plan.files())
    return result


def refuse_changes(
    folder: RunFolder, stored: Config, config: Config, overrides: Sequence[str]
) -> None:
    """Refuse any setting that would change the result of the run in `folder`."""
    changes = differences(stored, config)
    for key in MEMORY_KEYS:
        changes.pop(key, None)
    if not changes:
        return
    # When a whole option was swapped, its keys differ too, and only the swap is news.
    swaps = {key: values for key, values in changes.items() if key.endswith("._target_")}
    changes = swaps or changes

    where = short_path(folder.path)
    lines: list[str] = []
    for key, (old, new) in list(changes.items())[:_MOST_CHANGES_SHOWN]:
        line = f"is {format_value(old)} in {where}, and {format_value(new)} now"
        lines.append(f"{key}: {line}" if lines else line)  # the error itself gives the first key

    advice = "A run keeps its settings. Use another folder for a new run"
    if _could_be_a_branch(changes, stored, config):
        arguments = _typed_overrides(overrides, stored) if swaps else _as_overrides(changes)
        command = harness_command("branch", where, *arguments)
        advice += f", or go on from this one's state with\n  {command}"
    raise InputError(next(iter(changes)), "\n".join([*lines, advice]))


def refuse_changed_inputs(stored: Mapping[str, str], checksums: Mapping[str, str]) -> None:
    """Refuse data, or a rates file, whose checksum is not the stored one."""
    for key, checksum in checksums.items():
        if key not in stored:
            log.warning("%s: the run kept no checksum of it, so an edit can't be noticed", key)
        elif stored[key] != checksum:
            cause = f"the content has changed since the run began ({stored[key]}, now {checksum})"
            raise InputError(key, cause)


def _could_be_a_branch(changes: _Changes, stored: Config, config: Config) -> bool:
    if "_target_" not in config["model"]:  # only its script can build a run of `fit`
        return False
    return all(can_branch(key, stored) and not key.startswith("parent.") for key in changes)


def _as_overrides(changes: _Changes) -> list[str]:
    overrides = []
    for key, (old, new) in changes.items():
        prefix = "++" if old is None else ""  # the stored config may lack the key
        overrides.append(f"{prefix}{key}={format_value(new)}")
    return overrides


def _typed_overrides(overrides: Sequence[str], stored: Config) -> list[str]:
    """Return those that a branch takes. A swapped option can't be written as a change of keys."""
    taken = []
    for override in overrides:
        key = override.lstrip("+").partition("=")[0]
        if can_branch(key, stored) and not override.startswith("optimizer="):
            taken.append(override)
    return taken
