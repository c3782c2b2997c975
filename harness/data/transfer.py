"""Move arrays and batches to the device."""

from __future__ import annotations

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.system.nested import map_nested
from harness.system.tensors import to_device


def array_to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`. On the CPU, the two share their memory."""
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def batch_to_device(batch: Any, device: torch.device) -> Any:
    """Move a tensor, or any nesting of lists, tuples, dicts and dataclasses, to `device`.

    Any other object that has a `to` method is moved by that.
    """
    if device.type == "cpu":
        return batch

    def move(value: Any) -> Any:
        return to_device(value, device) if isinstance(value, Tensor) else value.to(device)

    return map_nested(batch, move, lambda value: hasattr(value, "to"))


def can_be_pinned(batch: Any) -> bool:
    """Return whether `batch` can go to pinned memory: not if it has tensors on a device already."""
    tensors: list[Tensor] = []
    map_nested(batch, tensors.append, torch.is_tensor)
    return all(tensor.is_cpu for tensor in tensors)
