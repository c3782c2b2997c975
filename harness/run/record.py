"""Find the stored record of findings that a run, a branch or an evaluation starts from."""

from __future__ import annotations

from typing import Any

from harness.checks.probes import FACTS_OF_THE_LOSS
from harness.config.plan import Plan
from harness.store import checkpoint, migrate
from harness.store.changes import data_changes
from harness.store.folder import RunFolder
from harness.store.schema import Checkpoint, Config
from harness.store.secrets import without_secrets

_KEYS_OF_THE_LAYOUT = ("data._target_", "data.train", "data.val.", "data.collate")
"""A key that begins with one of these may change what a batch looks like."""


def recorded_findings(folder: RunFolder, plan: Plan) -> dict[str, Any] | None:
    """Return the record that a run in `folder` must keep to, or None if it begins now."""
    state = checkpoint.Checkpoints(folder.checkpoints).peek()
    if state is None and plan.parent and not folder.has_checkpoints():
        state = checkpoint.read(plan.parent_checkpoint, mapped=True, verify=False)
    if state is None:
        return migrate.findings_of_unstarted_run(plan.config)
    return findings_for(state, plan.config)


def findings_for(state: Checkpoint, config: Config) -> dict[str, Any]:
    """Return as much of a checkpoint's record as holds under `config`."""
    recorded = migrate.findings_of(state)
    changed_keys = data_changes(state.config, config)
    has_other_layout = any(key.startswith(_KEYS_OF_THE_LAYOUT) for key in changed_keys)
    if has_other_layout or is_other_task(state.config, config):
        return {fact: value for fact, value in recorded.items() if fact not in FACTS_OF_THE_LOSS}
    return recorded


def is_other_task(old: Config, new: Config) -> bool:
    """Return whether two configs' tasks differ. Null is the same as absent."""
    old = without_secrets(old)
    new = without_secrets(new)
    old_task = {key: value for key, value in old["task"].items() if value is not None}
    new_task = {key: value for key, value in new["task"].items() if value is not None}
    return old_task != new_task
