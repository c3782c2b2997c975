"""Whether a folder may be trained in with given settings."""

from __future__ import annotations

from collections.abc import Mapping

from harness.errors import InputError
from harness.runs.folder import Config, RunFolder
from harness.runs.settings import differences, shown
from harness.shell import command, short

_BRANCHABLE = ("scheduler.", "optimizer.", "trainer.", "hooks.")


def can_branch(key: str) -> bool:
    """Whether a saved state still fits after this setting changes."""
    regroups = key.startswith("optimizer.groups.") and key.endswith(".match")
    return (
        key.startswith(_BRANCHABLE)
        and key not in ("optimizer._target_", "optimizer.amsgrad", "optimizer.centered")
        and not regroups
    )


def unpaused(config: Config) -> Config:
    """A stored config without its `trainer.stop_at`, which held for one invocation."""
    return {**config, "trainer": {**config["trainer"], "stop_at": None}}


def is_blank(folder: RunFolder) -> bool:
    """True if the folder holds no run, or one that failed before it had saved anything."""
    if not folder.exists():
        return True
    return folder.result().status == "failed" and not folder.has_checkpoints()


def refuse_changes(folder: RunFolder, stored: Config, config: Config, overrides: list[str]) -> None:
    """Refuse any setting that would change the result of the run in `folder`."""
    changed = differences(stored, config)
    if not changed:
        return
    # When a whole option was swapped, its keys differ too, and only the swap is news.
    changed = {k: v for k, v in changed.items() if k.endswith("._target_")} or changed
    (key, _), where = next(iter(changed.items())), short(folder.path)
    lines = [f"is {shown(old)} in {where}, and {shown(new)} now" for old, new in changed.values()]
    others = [f"{name}: {line}" for name, line in zip(changed, lines, strict=True)][1:6]
    advice = "A run keeps its settings. Use another folder for a new run"
    if all(map(can_branch, changed)) and "_target_" in config["model"]:
        swaps = [o for o in overrides if o.startswith(("scheduler=", "hooks=", "+hooks="))]
        values = [
            f"{'++' if old is None else ''}{k}={shown(new)}" for k, (old, new) in changed.items()
        ]
        if key.endswith("._target_"):
            values = [*swaps, *(o for o in overrides if can_branch(o.lstrip("+")))]
        advice += f", or go on from this one's state with\n  {command('branch', where, *values)}"
    raise InputError(key, "\n".join([lines[0], *others, advice]))


def refuse_changed_inputs(stored: Mapping[str, str], checksums: Mapping[str, str]) -> None:
    for key, new in checksums.items():
        if stored.get(key) != new:
            raise InputError(
                key, f"the content has changed since the run began ({stored.get(key)}, now {new})"
            )
