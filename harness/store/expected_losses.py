"""expected_losses.json: the losses that a run must give again when it is resumed.

The file lasts only until a resume has passed that check. So a refused resume is refused again.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from harness.store.documents import read_json, write_json
from harness.store.folder import RunFolder
from harness.store.schema import Damaged, Result
from harness.store.tables import STEPS

FILE_NAME = "expected_losses.json"
_MOST_LOSSES = 1000


@dataclass(frozen=True)
class ExpectedLosses:
    """Losses that an earlier process saw past a checkpoint, and the conditions that it ran in."""

    losses: dict[int, float]
    """By the number of their update."""
    conditions: dict[str, Any]
    gradient_norm: float | None = None
    """That of the first of those updates, if a run paused with state that no checkpoint holds."""

    def write(self, folder: RunFolder) -> None:
        """Write the file. JSON has no NaN, and a run with such a loss is about to diverge."""
        finite = {str(step): loss for step, loss in self.losses.items() if math.isfinite(loss)}
        content: dict[str, Any] = {"losses": finite, "conditions": self.conditions}
        if self.gradient_norm is not None and math.isfinite(self.gradient_norm):
            content["gradient_norm"] = self.gradient_norm
        write_json(_path(folder), content)


def conditions_of(result: Result) -> dict[str, Any]:
    """Return what decides a loss's bits besides the run's settings. None means unknown."""
    return {
        "device": result.device,
        "ranks": result.ranks,
        "torch": result.versions.get("torch"),
        "micro_batch_size": result.micro_batch_size,
    }


def find_expected_losses(folder: RunFolder, step: int) -> ExpectedLosses | None:
    """Return the losses from update `step` on: those in the file, or else those in steps.csv."""
    stored = _read(folder)
    if stored and step in stored.losses:
        return stored

    rows = (row for row in STEPS.rows(folder.path) if row["step"] >= step and "loss" in row)
    losses = {int(row["step"]): float(row["loss"]) for row in islice(rows, _MOST_LOSSES)}
    if step not in losses:
        return None
    conditions = conditions_of(folder.result())
    if any(folder.checkpoints.glob("*.damaged")):
        # The run may have fallen back past a resume, and then result.json is another process's.
        conditions = dict.fromkeys(conditions)
    return ExpectedLosses(losses, conditions)


def remove_expected_losses(folder: RunFolder) -> None:
    """Remove the file, if it is there."""
    _path(folder).unlink(missing_ok=True)


def _read(folder: RunFolder) -> ExpectedLosses | None:
    """A run can go on without the file, so a damaged one counts as missing."""
    with suppress(Damaged, KeyError, TypeError, ValueError, AttributeError):
        content = read_json(_path(folder))
        if content:
            losses = {int(step): float(loss) for step, loss in content["losses"].items()}
            norm = float(content["gradient_norm"]) if "gradient_norm" in content else None
            return ExpectedLosses(losses, dict(content["conditions"]), norm)
    return None


def _path(folder: RunFolder) -> Path:
    return folder.path / FILE_NAME
