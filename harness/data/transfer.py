"""Move arrays and batches to the device."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.system.nested import map_nested
from harness.system.tensors import to_device

log = logging.getLogger(__name__)

_SHARE_FOR_DATA = 0.25
"""Of a device's free memory. The model, its optimizer and its activations are yet to come."""


def storage_device(arrays: Iterable[NDArray[Any]], device: torch.device) -> torch.device:
    """Return where to keep a source's arrays: on `device` if they fit, or else on the host."""
    size = sum(array.nbytes for array in arrays)
    if size <= _SHARE_FOR_DATA * _free_bytes(device):
        return device
    log.info("data: its %.1f GB stay on the host, and batches are copied to %s", size / 1e9, device)
    return torch.device("cpu")


def _free_bytes(device: torch.device) -> float:
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    backend = torch.get_device_module(device)
    if not hasattr(backend, "mem_get_info"):
        return math.inf
    free, _ = backend.mem_get_info(device)
    return float(free)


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
