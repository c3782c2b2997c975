"""Put a model on its device, in the memory layout of the data."""

from __future__ import annotations

from typing import cast

import torch
from torch import Tensor, nn

from harness.engine.feed import Feed


def place(model: nn.Module, feed: Feed, device: torch.device) -> None:
    model.to(device)
    if not feed.info.channels_last:
        return
    unsafe = [m for m in model.modules() if device.type == "cpu" and _breaks_in_channels_last(m)]
    for convolution in unsafe:
        convolution.register_forward_pre_hook(_channels_first)
    kept = {parameter for convolution in unsafe for parameter in convolution.parameters()}
    for parameter in model.parameters():
        if not nn.parameter.is_lazy(parameter) and parameter.ndim == 4 and parameter not in kept:
            parameter.data = parameter.data.to(memory_format=torch.channels_last)
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = not torch.backends.cudnn.deterministic


def follow_parameters(optimizer: torch.optim.Optimizer) -> None:
    """State that it has already, as Adagrad does, must take their new device and layout."""
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            is_counter = key in ("step", "mu_product", "eta", "mu")
            if isinstance(value, Tensor) and value.shape == parameter.shape and not is_counter:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def batch_norms(model: nn.Module) -> list[nn.BatchNorm1d]:
    """Those of any dimension, lazy or synchronised, that are in train mode."""
    plain = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    kinds = (*plain, nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)
    return [cast(nn.BatchNorm1d, m) for m in model.modules() if isinstance(m, kinds) and m.training]


def _breaks_in_channels_last(module: nn.Module) -> bool:
    """For a strided 1x1 convolution with fewer channels than a vector holds, oneDNN writes past
    its workspace and gives a wrong gradient: github.com/uxlfoundation/oneDNN/issues/6035."""
    return (
        isinstance(module, nn.Conv2d)
        and max(module.kernel_size) == 1
        and max(module.stride) > 1
        and module.in_channels < 16 * module.groups
    )


def _channels_first(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(tensor.contiguous() for tensor in inputs)
