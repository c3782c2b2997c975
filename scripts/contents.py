"""Read all that a run computed, in a form that `==` compares bit for bit."""

from __future__ import annotations

import csv
import json
from pathlib import Path
from typing import Any

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness.distributed.checkpoint import read_unsharded
from harness.store import checkpoint


def contents(folder: Path, last_only: bool = False) -> dict[str, Any]:
    """Return everything in a run's folder but its timings.

    `last_only` leaves out all checkpoints but the last, and that one's config. It is for runs
    that saved as they were stopped, and so kept other checkpoints than the straight run.
    """
    parts = _last_checkpoint(folder) if last_only else _all_checkpoints(folder)
    for path in folder.glob("*.csv"):
        parts[path.name] = list(csv.DictReader(path.read_text().splitlines()))
    parts |= _tensorboard_scalars(folder)
    parts["result"] = json.loads((folder / "result.json").read_text())
    parts["picture"] = (folder / "curves.png").read_bytes()
    return {name: _comparable(part) for name, part in parts.items()}


def differing(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    """Return the names of the parts in which the `contents` of two runs differ."""
    return [name for name in first.keys() | second.keys() if first.get(name) != second.get(name)]


def _all_checkpoints(folder: Path) -> dict[str, Any]:
    """Return what each checkpoint holds, and a listing of their folder."""
    parts: dict[str, Any] = {path.name: _read(path) for path in folder.glob("checkpoints/*.pt")}
    # The middle of a sharded save's name is random.
    names = [path.name.split(".") for path in (folder / "checkpoints").iterdir()]
    parts["checkpoints"] = sorted((name[0], name[-1]) for name in names)
    return parts


def _last_checkpoint(folder: Path) -> dict[str, Any]:
    path = max(folder.glob("checkpoints/*.pt"))
    return {path.name: _read(path) | {"config": None}}


def _read(path: Path) -> dict[str, Any]:
    """Return a checkpoint's fields, with its shards read and its cost in updates alone."""
    state = read_unsharded(checkpoint.read(path), path)
    return vars(state) | {"cost": state.cost.computed_steps}


def _tensorboard_scalars(folder: Path) -> dict[str, Any]:
    events = EventAccumulator(
        str(folder / "tensorboard"), {"scalars": 0}, purge_orphaned_data=False
    ).Reload()
    scalars = {}
    for tag in events.Tags()["scalars"]:
        scalars[tag] = [(event.step, event.value) for event in events.Scalars(tag)]
    return scalars


def _comparable(value: Any) -> Any:
    """Return `value` with its tensors as lists, and without its timings."""
    if isinstance(value, dict):
        return {key: _comparable(item) for key, item in value.items() if key != "elapsed"}
    if isinstance(value, list | tuple):
        return [_comparable(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return value
