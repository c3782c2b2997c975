"""Whether a folder may be trained in with given settings."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence

from harness.config.plan import Plan
from harness.errors import InputError
from harness.store.changes import can_branch, differences
from harness.store.folder import RunFolder
from harness.store.schema import Config, Result
from harness.store.settings import format_value
from harness.store.sweep import SweepFolder
from harness.system.shell import harness_command, short_path

log = logging.getLogger(__name__)


def check_folder(folder: RunFolder, plan: Plan, overrides: Sequence[str]) -> None:
    """It must be free, or hold this very run."""
    if SweepFolder(folder.path).exists():
        raise InputError(folder.path, "holds a sweep. Use another folder for a single run")
    if folder.path.exists() and not folder.path.is_dir():
        raise InputError(folder.path, "is a file, and a run needs a folder")
    for path in folder.foreign_files():
        raise InputError(path, "is not a run's, and would be overwritten. Use another folder")
    if not folder.is_blank():
        refuse_changes(folder, folder.config(), plan.config, overrides)


def earlier_result(folder: RunFolder, plan: Plan) -> Result | None:
    """The result, if the run is over and its inputs are the plan's."""
    result = folder.result()
    if not result.over:
        return None
    refuse_changed_inputs(result.inputs, plan.files())
    # Data at another path has to be loaded before it can be told from the run's own.
    return (
        result if folder.config()["data"].get("path") == plan.config["data"].get("path") else None
    )


def refuse_changes(
    folder: RunFolder, stored: Config, config: Config, overrides: Sequence[str]
) -> None:
    """Refuse any setting that would change the result of the run in `folder`."""
    changed = differences(stored, config)
    if not changed:
        return
    # When a whole option was swapped, its keys differ too, and only the swap is news.
    changed = {k: v for k, v in changed.items() if k.endswith("._target_")} or changed
    key, where = next(iter(changed)), short_path(folder.path)
    lines = [
        f"is {format_value(old)} in {where}, and {format_value(new)} now"
        for old, new in changed.values()
    ]
    others = [f"{name}: {line}" for name, line in zip(changed, lines, strict=True)][1:6]
    advice = "A run keeps its settings. Use another folder for a new run"
    if "_target_" in config["model"] and all(
        can_branch(name, stored) and not name.startswith("parent.") for name in changed
    ):
        values = [
            f"{'++' if old is None else ''}{k}={format_value(new)}"
            for k, (old, new) in changed.items()
        ]
        if key.endswith("._target_"):
            values = [o for o in overrides if can_branch(o.lstrip("+").partition("=")[0], stored)]
            values = [o for o in values if not o.startswith("optimizer=")]
        advice += (
            f", or go on from this one's state with\n  {harness_command('branch', where, *values)}"
        )
    raise InputError(key, "\n".join([lines[0], *others, advice]))


def refuse_changed_inputs(stored: Mapping[str, str], checksums: Mapping[str, str]) -> None:
    for key, new in checksums.items():
        if key not in stored:
            log.warning("%s: the run kept no checksum of it, so an edit can't be noticed", key)
        elif stored[key] != new:
            raise InputError(
                key, f"the content has changed since the run began ({stored[key]}, now {new})"
            )
