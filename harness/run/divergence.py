"""Judge from a diverged run's log whether its rate or one batch is the likelier cause."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from harness.config.overrides import key_of
from harness.store.folder import RunFolder
from harness.store.tables import STEPS, Row
from harness.system.shell import short_path

_LOOKED_AT, _CALM, _FEWEST = 200, 20, 5
_SPIKE, _CLIMB, _LOWER = 20, 2, 3


class Diagnosis(NamedTuple):
    is_one_batch: bool
    onset: int
    """A checkpoint of at most this many updates is from before the trouble."""
    sentence: str


def diagnose(folder: Path) -> Diagnosis:
    """A bad batch comes out of the blue. Too high a rate makes the loss climb, or strikes as soon
    as the run begins or the rate jumps."""
    rows = [row for row in deque(STEPS.rows(folder), _LOOKED_AT) if "loss" in row]
    if not rows:
        return Diagnosis(False, 0, "The rate is the likelier cause")
    if not rows[-1]["step"] and not math.isfinite(rows[-1]["loss"]):
        return Diagnosis(True, 0, "No update had been made, so the cause is the batch or the model")
    made = [row for row in rows if not row.get("skipped")]
    if rows[-1].get("skipped"):
        return Diagnosis(
            False,
            _lowest(made),
            "So many are seldom one batch's doing: the rate is the likelier cause, or a stretch "
            "of the data",
        )
    for i, row in enumerate(made):
        before = made[max(0, i - _CALM) : i]
        is_spike = not abs(row["loss"]) <= _SPIKE * max(
            (abs(r["loss"]) for r in before), default=math.inf
        )
        if (is_spike or row is made[-1]) and _is_calm([*before, *[row] * (not is_spike)]):
            step = int(row["step"])
            where = "at" if is_spike else "at or just before"
            sentence = (
                "One batch is the likelier cause: the loss and the rate were steady until a "
                f"fault {where} step {step}"
            )
            return Diagnosis(True, step, sentence)
        if is_spike:
            break
    return Diagnosis(
        False, _lowest(made), "The rate is the likelier cause: the loss was not steady before"
    )


def _is_calm(before: Sequence[Row]) -> bool:
    if len(before) < _FEWEST:
        return False
    sizes, rates = [abs(own["loss"]) for own in before], [own.get("lr", 0) for own in before]
    half = len(sizes) // 2
    return max(sizes[half:]) <= _CLIMB * max(sizes[:half]) and rates[-1] <= _CLIMB * max(rates[:-3])


def _lowest(rows: Sequence[Row]) -> int:
    finite = [row for row in rows if math.isfinite(row["loss"])]
    return int(min(finite, key=lambda row: row["loss"])["step"]) if finite else 0


def recovery_arguments(folder: RunFolder) -> list[str]:
    """The arguments that go on from before the trouble, or start again if nothing is that old."""
    config, launch, found = folder.config(), folder.launch(), diagnose(folder.path)
    if found.is_one_batch:
        is_alone = config["hooks"].keys() <= {"progress", "tensorboard"}
        cure = (
            "hooks=spike_guard"
            if is_alone
            else "++hooks.spike_guard._target_=harness.hooks.SpikeGuard"
        )
    elif "peak" in config["scheduler"]:
        highest = max((row.get("lr", 0) for row in STEPS.rows(folder.path)), default=0)
        cure = f"scheduler.peak={(config['scheduler']['peak'] or highest) / _LOWER:.3g}"
    else:
        cure = f"optimizer.lr={(config['optimizer'].get('lr') or 0) / _LOWER:.3g}"
    files = sorted(folder.checkpoints.glob("step-*.pt"))
    if earlier := [file for file in files if file.name <= f"step-{found.onset:08d}.pt"]:
        return ["branch", short_path(earlier[-1]), cure]
    return [*(o for o in launch.command if key_of(o) != key_of(cure)), cure]
