"""Find the settings that tell runs apart. They become the columns of the report's table."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from harness.report.entries import Entry
from harness.store.changes import When, hook_settings, identity_keys, may_change
from harness.store.secrets import secret_keys
from harness.store.settings import is_location, is_within


def varying_keys(entries: Sequence[Entry]) -> list[str]:
    """Return the overrides whose values differ, then the config keys that those don't explain.

    So `scheduler=noam,cosine` is one column, and not one for each key that the two files differ in.
    An override that changes no result, such as a tracker, counts only where nothing else differs.
    """
    config_keys = _config_keys(entries)
    moved_keys = _keys_of_moved_inputs(config_keys, entries)

    keys = []
    harmless_keys = []
    for key in _override_keys(entries):
        if key in moved_keys or len({entry.setting(key) for entry in entries}) == 1:
            continue
        if _changes_results(key, entries):
            keys.append(key)
        else:
            harmless_keys.append(key)

    keys += [key for key in _unexplained(config_keys, keys, entries) if key not in moved_keys]
    return keys + _unexplained(harmless_keys, keys, entries)


def column_cells(key: str, entries: Sequence[Entry]) -> list[str]:
    """Return each run's value of `key`. Absolute paths lose the folders that they all share."""
    cells = [entry.setting(key) for entry in entries]
    if not is_location(key):
        return cells
    parents = [Path(cell).parent for cell in cells if Path(cell).is_absolute()]
    if not parents:
        return cells
    shared_prefix = os.path.commonpath(parents) + os.sep
    return [cell.removeprefix(shared_prefix) for cell in cells]


def _unexplained(
    candidates: Sequence[str], keys: Sequence[str], entries: Sequence[Entry]
) -> list[str]:
    """Return the candidates that differ between some runs that agree in all of `keys`."""
    groups = []
    for entry in entries:
        groups.append(tuple(entry.setting(key) for key in keys))
    unexplained = []
    for candidate in candidates:
        values = [entry.setting(candidate) for entry in entries]
        subgroups = set(zip(groups, values, strict=True))
        if len(subgroups) > len(set(groups)):
            unexplained.append(candidate)
    return unexplained


def _changes_results(key: str, entries: Sequence[Entry]) -> bool:
    """Return whether an override's key, whose value differs among the runs, affects results."""
    if not key.startswith("hooks"):
        return not may_change(key, When.RESUME)
    variants = set()
    for entry in entries:
        settings = hook_settings(entry.config).items()
        under_key = [(name, value) for name, value in settings if is_within(name, key)]
        variants.add(repr(under_key))
    return len(variants) > 1


def _override_keys(entries: Sequence[Entry]) -> list[str]:
    """Return the keys that any run was given on its command line, in order of appearance."""
    keys: dict[str, None] = {}
    for entry in entries:
        keys.update(dict.fromkeys(entry.overrides))
        if "trial" in entry.config:
            keys["trainer.duration"] = None
    for entry in entries:
        for key in secret_keys(entry.config):
            keys.pop(key, None)
    keys.pop("trainer.stop_at", None)  # it held only until the run was resumed
    return list(keys)


def _config_keys(entries: Sequence[Entry]) -> list[str]:
    """Return the config keys that can change what a run computes, in order of appearance."""
    keys: dict[str, None] = {}
    for entry in entries:
        keys.update(dict.fromkeys(identity_keys(entry.config)))
    keys.pop("trainer.seconds_per_update", None)  # each job measures its own

    # The step is enough to say where a branch began, unless two checkpoints have the same step.
    parent_keys = ["parent.step"]
    origins = {(entry.branch_step, entry.parent_checkpoint) for entry in entries}
    if len(origins) > len({entry.branch_step for entry in entries}):
        parent_keys.append("parent.checkpoint")
    return [key for key in keys if key in parent_keys or not key.startswith("parent.")]


def _keys_of_moved_inputs(keys: Sequence[str], entries: Sequence[Entry]) -> set[str]:
    """Return the keys that name data or a rates file that has only moved, which is no setting.

    An input has moved if every run read the same content, and some run's path is gone.
    """
    fingerprints = {repr(entry.result.inputs) for entry in entries if entry.result.inputs}
    if len(fingerprints) != 1:
        return set()
    moved_keys = set()
    for key in keys:
        if not is_location(key) or key == "init_from":
            continue
        if not all(Path(entry.setting(key)).exists() for entry in entries):
            moved_keys.add(key)
    return moved_keys
