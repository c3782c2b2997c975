"""An update's record. Its tensors stay on the device until many records are fetched together."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from harness.engine.world import World
from harness.errors import RunError


def plain_metrics(metrics: dict[str, Any]) -> dict[str, float]:
    """With whatever hooks have added."""
    try:
        return {str(name): float(value) for name, value in metrics.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise RunError(f"what a hook adds to the metrics must be one number ({error})") from None


def hold_values(record: dict[str, Any]) -> None:
    """Copy the tensors that a hook has recorded, since they may change before they are fetched."""
    for key, value in record.items():
        if type(value) not in (float, int) and key != "loss" and isinstance(value, Tensor):
            record[key] = value.detach().clone()


def make_plain(records: list[dict[str, Any]], device: torch.device) -> None:
    """Replace each tensor, and whatever else a hook recorded, by a Python number."""
    cells = [(r, key) for r in records for key, v in r.items() if type(v) not in (float, int)]
    tensors = [(r, key) for r, key in cells if isinstance(r[key], Tensor) and r[key].numel() == 1]
    stacked = torch.stack([record[key].detach().to(device).reshape(()) for record, key in tensors])
    for (record, key), value in zip(tensors, stacked.tolist(), strict=True):
        record[key] = value
    for record, key in cells:
        try:
            record[key] = float(record[key])
        except (TypeError, ValueError, RuntimeError):
            raise RunError(f"record[{key!r}] must be one number, not {record[key]!r:.80}") from None


def average_parts(records: list[dict[str, Any]], names: Collection[str], world: World) -> None:
    """Replace this rank's part of each loss by the ranks' mean, which is the whole batch's."""
    ranks = world.gather([{n: v for n, v in record.items() if n in names} for record in records])
    for record, *parts in zip(records, *ranks, strict=True):
        for name in dict.fromkeys(name for own in parts for name in own):
            record[name] = sum(own.get(name, 0) for own in parts) / world.size
