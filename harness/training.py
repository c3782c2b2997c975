"""Train a resolved config in a folder."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.build import Plan
from harness.errors import InputError
from harness.process import load_torch
from harness.runs.folder import Result, RunFolder
from harness.runs.reopen import is_blank, refuse_changed_inputs, refuse_changes
from harness.signals import StopRequest


def settled(plan: Plan, folder: Path, overrides: list[str]) -> Result | None:
    """The result, if this run is already over in `folder`. Any other run there is refused."""
    run = RunFolder(folder)
    if (folder / "sweep.json").exists():
        raise InputError(folder, "holds a sweep. Use another folder for a single run")
    if folder.exists() and not folder.is_dir():
        raise InputError(folder, "is a file, and a run needs a folder")
    if is_blank(run):
        return None
    stored, result = run.config(), run.result()
    refuse_changes(run, stored, plan.config, overrides)
    if not result.over:
        return None
    refuse_changed_inputs(result.inputs, plan.files())
    # Data at another path has to be loaded before it can be told from the run's own.
    return result if stored["data"].get("path") == plan.config["data"].get("path") else None


def train(plan: Plan, folder: Path, launch: Mapping[str, Any]) -> Result:
    load_torch()
    from harness.engine.world import joined
    from harness.run import Run

    with joined(plan.trainer.device) as world:
        parts = plan.parts(world)
        with StopRequest().listening() as stop:
            return Run(parts, folder, launch, stop).train()
