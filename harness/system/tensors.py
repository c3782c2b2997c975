"""Choose a device, and move and compare tensors on any device."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from harness.errors import FullKeyError


def choose_device(name: str, slot: int = 0) -> torch.device:
    """Return the device that `trainer.device` names, and make it the current one.

    `auto` is CUDA, else MPS, else the CPU. A name with no index, such as `cuda`, takes device
    number `slot`, so that ranks and the jobs of a sweep spread over a machine's GPUs.
    """
    name = str(name).lower()
    if name == "auto":
        name = _fastest_device_type()
    device_type, _, index = name.partition(":")
    if not _is_device_type(device_type) or (index and not index.isdigit()):
        raise FullKeyError("trainer.device", f"must be auto, cpu, mps, cuda or cuda:N, not {name}")
    if device_type == "cpu":
        return torch.device("cpu")

    backend = torch.get_device_module(device_type)
    count = backend.device_count()
    if int(index or 0) >= count:
        cause = f"{name} is not available: torch finds {count} of them"
        raise FullKeyError("trainer.device", cause)
    device = torch.device(device_type, int(index) if index else slot % count)
    if hasattr(backend, "set_device"):
        backend.set_device(device)
    return device


def devices_named(name: str) -> list[str]:
    """Return each device that `choose_device` may give for `name`, without starting to use any."""
    if name == "auto":
        name = _fastest_device_type()
    if name == "cpu" or ":" in name or not _is_device_type(name):
        return [name]
    return [f"{name}:{index}" for index in range(torch.get_device_module(name).device_count())]


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to `device`, in float32 if it is float64 and the device lacks that type.

    NumPy makes float64 without being asked, and MPS has none.
    """
    if tensor.dtype == torch.float64 and not _has_doubles(device):
        tensor = tensor.float()
    return tensor.to(device, non_blocking=device.type == "cuda")


def local_shard(tensor: Tensor) -> Tensor:
    """Return this rank's part of a sharded tensor, or all of any other tensor, detached."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):  # importing DTensor for `isinstance` would slow every start
        return tensor.to_local()  # type: ignore[no-any-return]
    return tensor


def tensors_equal(first: Tensor, second: Tensor) -> bool:
    """Return whether two tensors have the same device, shape and values.

    torch can't compare sparse tensors. They seldom change, so two of one layout count as equal.
    """
    if first.layout != torch.strided or second.layout != torch.strided:
        return first.layout == second.layout
    return first.device == second.device and torch.equal(first, second)


def _fastest_device_type() -> str:
    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available():
        return "mps"
    return "cpu"


def _is_device_type(name: str) -> bool:
    """Each type of device has a module in torch that counts them, as `torch.cuda` does."""
    return name != "accelerator" and hasattr(getattr(torch, name, None), "device_count")


@cache  # it is asked for every batch
def _has_doubles(device: torch.device) -> bool:
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an allocation failed. Only CUDA's failure has a class of its own."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
