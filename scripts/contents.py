"""All that a run computed, in a form that `==` compares bit for bit."""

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
    """Everything in the folder but its timings. `last_only` is for runs that saved as they were
    stopped, and so kept other checkpoints."""
    events = EventAccumulator(
        str(folder / "tensorboard"), {"scalars": 0}, purge_orphaned_data=False
    ).Reload()
    found: dict[str, Any] = {}
    for path in sorted(folder.glob("checkpoints/*.pt"))[-1 if last_only else 0 :]:
        state = vars(read_unsharded(checkpoint.read(path), path))
        found[path.name] = state | {"cost": state["cost"].computed_steps}
        found[path.name] |= {"config": None} if last_only else {}
    if not last_only:  # a sharded save has a random name
        names = (path.name.split(".") for path in (folder / "checkpoints").iterdir())
        found["checkpoints"] = sorted((name[0], name[-1]) for name in names)
    for path in folder.glob("*.csv"):
        found[path.name] = list(csv.DictReader(path.read_text().splitlines()))
    for tag in events.Tags()["scalars"]:
        found[tag] = [(event.step, event.value) for event in events.Scalars(tag)]
    found["result"] = json.loads((folder / "result.json").read_text())
    found["picture"] = (folder / "curves.png").read_bytes()
    return {name: _plain(value) for name, value in found.items()}


def differing(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    return [name for name in first.keys() | second.keys() if first.get(name) != second.get(name)]


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if key != "elapsed"}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if isinstance(value, torch.Tensor) else value
