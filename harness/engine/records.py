"""An update's record, which becomes a row of steps.csv.

Reading a tensor waits for the device. So a record's tensors stay there, until those of many
records are fetched together.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from harness.engine.world import World
from harness.errors import RunError

Record = dict[str, Any]

_PLAIN_NUMBERS = (float, int)


def plain_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Return an evaluation's metrics, with whatever hooks have added, as Python floats."""
    try:
        return {str(name): float(value) for name, value in metrics.items()}
    except (TypeError, ValueError, RuntimeError) as error:
        raise RunError(f"what a hook adds to the metrics must be one number ({error})") from None


def snapshot_tensors(record: Record) -> None:
    """Copy the tensors that a hook has recorded, since they may change before they are fetched."""
    for key, value in record.items():
        # Most values are plain, and `type` tells that faster than `isinstance` does.
        if type(value) not in _PLAIN_NUMBERS and key != "loss" and isinstance(value, Tensor):
            record[key] = value.detach().clone()


def fetch_values(records: list[Record], device: torch.device) -> None:
    """Replace each tensor, and whatever else a hook recorded, by a Python number, in one read."""
    tensor_cells = []
    for record in records:
        for key, value in record.items():
            if type(value) in _PLAIN_NUMBERS:
                continue
            if isinstance(value, Tensor) and value.numel() == 1:
                tensor_cells.append((record, key))
            else:
                record[key] = _to_float(key, value)

    scalars = [record[key].detach().to(device).reshape(()) for record, key in tensor_cells]
    values = torch.stack(scalars).tolist()
    for (record, key), value in zip(tensor_cells, values, strict=True):
        record[key] = _to_float(key, value)


def average_losses(records: list[Record], loss_names: Collection[str], world: World) -> None:
    """Replace this rank's part of each loss by the ranks' mean, which is the whole batch's loss."""
    local_losses = []
    for record in records:
        local_losses.append({name: value for name, value in record.items() if name in loss_names})
    losses_by_rank = world.gather(local_losses)

    for index, record in enumerate(records):
        # A part of the loss may be missing on some ranks, where it counts as 0.
        parts: dict[str, list[float]] = {}
        for rank_losses in losses_by_rank:
            for name, value in rank_losses[index].items():
                parts.setdefault(name, []).append(value)
        for name, values in parts.items():
            record[name] = sum(values) / world.size


def _to_float(key: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise RunError(f"record[{key!r}] must be one number, not {value!r:.80}") from None
