"""Judge from a diverged run's log whether its rate or one batch is the likelier cause.

A bad batch comes out of the blue. Too high a rate makes the loss climb, or strikes as soon as the
run begins or the rate jumps.
"""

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

_ROWS_TO_READ = 200
_WINDOW = 20
"""The updates before a fault that must have been steady, for a batch to be blamed."""
_SHORTEST_WINDOW = 5
_SPIKE_FACTOR = 20
"""A loss is a spike if it is this many times the window's largest."""
_CLIMB_FACTOR = 2
"""A loss or a rate that grows by more than this within the window is not steady."""
_RECENT_UPDATES = 3
"""A jump of the rate within these last updates counts against it."""
_RATE_DIVISOR = 3
"""How much lower a rate is suggested."""


class Diagnosis(NamedTuple):
    """The likelier cause of a divergence."""

    is_one_batch: bool
    onset: int
    """A checkpoint of at most this many updates is from before the trouble."""
    sentence: str


def diagnose(folder: Path) -> Diagnosis:
    """Return the likelier cause, going by the end of the run's steps.csv."""
    rows = [row for row in deque(STEPS.rows(folder), _ROWS_TO_READ) if "loss" in row]
    if not rows:
        return Diagnosis(False, 0, "The rate is the likelier cause")
    last = rows[-1]
    if last["step"] == 0 and not math.isfinite(last["loss"]):
        return Diagnosis(True, 0, "No update had been made, so the cause is the batch or the model")

    applied = [row for row in rows if not row.get("skipped")]
    if last.get("skipped"):  # the spike guard ended the run, after skipping many in a row
        sentence = (
            "So many are seldom one batch's doing: the rate is the likelier cause, or a stretch "
            "of the data"
        )
        return Diagnosis(False, _step_of_lowest_loss(applied), sentence)

    spike = _first_spike(applied)
    if spike is not None:
        if _is_steady(_window_before(applied, spike)):
            return _blame_batch(applied[spike], "at")
    elif _is_steady([*_window_before(applied, len(applied) - 1), last]):
        return _blame_batch(last, "at or just before")  # the weights failed, and not the loss
    sentence = "The rate is the likelier cause: the loss was not steady before"
    return Diagnosis(False, _step_of_lowest_loss(applied), sentence)


def recovery_arguments(folder: RunFolder) -> list[str]:
    """Return a command's arguments that go on from before the trouble, with a cure for it.

    If no checkpoint is that old, they start the run again.
    """
    diagnosis = diagnose(folder.path)
    cure = _add_spike_guard(folder) if diagnosis.is_one_batch else _lower_the_rate(folder)
    latest_name = f"step-{diagnosis.onset:08d}.pt"
    earlier = [file for file in folder.checkpoints.glob("step-*.pt") if file.name <= latest_name]
    if earlier:
        return ["branch", short_path(max(earlier)), cure]
    arguments = [arg for arg in folder.launch().command if key_of(arg) != key_of(cure)]
    return [*arguments, cure]


def _window_before(rows: Sequence[Row], index: int) -> Sequence[Row]:
    return rows[max(0, index - _WINDOW) : index]


def _first_spike(rows: Sequence[Row]) -> int | None:
    """Return the index of the first loss that is NaN, or far above those before it."""
    for index, row in enumerate(rows):
        earlier = [abs(before["loss"]) for before in _window_before(rows, index)]
        limit = _SPIKE_FACTOR * max(earlier, default=math.inf)
        if math.isnan(row["loss"]) or abs(row["loss"]) > limit:
            return index
    return None


def _is_steady(window: Sequence[Row]) -> bool:
    if len(window) < _SHORTEST_WINDOW:
        return False
    losses = [abs(row["loss"]) for row in window]
    rates = [row.get("lr", 0) for row in window]
    half = len(losses) // 2
    loss_is_steady = max(losses[half:]) <= _CLIMB_FACTOR * max(losses[:half])
    rate_is_steady = rates[-1] <= _CLIMB_FACTOR * max(rates[:-_RECENT_UPDATES])
    return loss_is_steady and rate_is_steady


def _blame_batch(row: Row, where: str) -> Diagnosis:
    step = int(row["step"])
    sentence = (
        "One batch is the likelier cause: the loss and the rate were steady until a "
        f"fault {where} step {step}"
    )
    return Diagnosis(True, step, sentence)


def _step_of_lowest_loss(rows: Sequence[Row]) -> int:
    finite = [row for row in rows if math.isfinite(row["loss"])]
    if not finite:
        return 0
    return int(min(finite, key=lambda row: row["loss"])["step"])


def _add_spike_guard(folder: RunFolder) -> str:
    has_only_default_hooks = folder.config()["hooks"].keys() <= {"progress", "tensorboard"}
    if has_only_default_hooks:
        return "hooks=spike_guard"
    return "++hooks.spike_guard._target_=harness.hooks.SpikeGuard"  # this keeps the others


def _lower_the_rate(folder: RunFolder) -> str:
    config = folder.config()
    if "peak" not in config["scheduler"]:
        return f"optimizer.lr={(config['optimizer'].get('lr') or 0) / _RATE_DIVISOR:.3g}"
    highest_logged = max((row.get("lr", 0) for row in STEPS.rows(folder.path)), default=0)
    peak = config["scheduler"]["peak"] or highest_logged
    return f"scheduler.peak={peak / _RATE_DIVISOR:.3g}"
