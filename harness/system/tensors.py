"""Devices, and tensors on them."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from harness.errors import FullKeyError


def choose_device(name: str, slot: int = 0) -> torch.device:
    """`auto` is CUDA, else MPS, else the CPU. `slot` deals ranks and jobs round the GPUs."""
    name = str(name).lower()
    if name == "auto":
        mps = torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    kind, _, index = name.partition(":")
    if (
        not hasattr(getattr(torch, kind, None), "device_count")
        or kind == "accelerator"
        or (index and not index.isdigit())
    ):
        raise FullKeyError("trainer.device", f"must be auto, cpu, mps, cuda or cuda:N, not {name}")
    if kind == "cpu":
        return torch.device("cpu")
    module = torch.get_device_module(kind)
    if int(index or 0) >= (count := module.device_count()):
        raise FullKeyError(
            "trainer.device", f"{name} is not available: torch finds {count} of them"
        )
    device = torch.device(kind, int(index) if index else slot % count)
    if hasattr(module, "set_device"):
        module.set_device(device)
    return device


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """NumPy makes doubles without being asked, and MPS has none."""
    if tensor.dtype == torch.float64 and not _has_doubles(device):
        tensor = tensor.float()
    return tensor.to(device, non_blocking=device.type == "cuda")


@cache
def _has_doubles(device: torch.device) -> bool:
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's part of a sharded tensor, or the whole of any other."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
