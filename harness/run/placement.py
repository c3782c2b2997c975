"""Put a model and its optimizer on their device, in the form that runs fastest there."""

from __future__ import annotations

from typing import cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.engine.trainer import Trainer
from harness.engine.world import World

_OPTIMIZER_COUNTERS = ("step", "mu_product", "eta", "mu")
"""torch keeps these where it wants them, even for a parameter that has their shape."""
_VECTOR_CHANNELS = 16


def place_model(model: nn.Module, device: torch.device, channels_last: bool) -> None:
    """Move a model to `device`, and give its convolutions the memory layout of the data."""
    model.to(device)
    if not channels_last:
        return

    channels_first: set[Tensor] = set()
    for module in model.modules():
        if device.type == "cpu" and _breaks_in_channels_last(module):
            module.register_forward_pre_hook(_make_contiguous)
            channels_first.update(module.parameters())
    for parameter in model.parameters():
        if nn.parameter.is_lazy(parameter) or parameter in channels_first:
            continue
        if parameter.ndim == 4:
            parameter.data = parameter.data.to(memory_format=torch.channels_last)
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = not torch.backends.cudnn.deterministic


def place_optimizer(optimizer: Optimizer, trainer: Trainer, device: torch.device) -> None:
    """Fit an optimizer to its parameters' device and layout, which `place_model` has changed."""
    # Some optimizers, such as Adagrad, make their state as they are built.
    for parameter, state in optimizer.state.items():
        for key, value in state.items():
            is_like_parameter = isinstance(value, Tensor) and value.shape == parameter.shape
            if is_like_parameter and key not in _OPTIMIZER_COUNTERS:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
    if trainer.precision == "fp16" and device.type not in ("cpu", "cuda"):
        # MPS's fused Adam applies an update that has overflowed, so the scaler must check first.
        optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]


def compile_model(
    model: nn.Module, optimizer: Optimizer, trainer: Trainer, world: World
) -> nn.Module:
    """Return the model under `torch.compile`, and keep the optimizer's rates in tensors.

    A float is a constant to the compiler, while a tensor takes a new value without recompiling.
    """
    rate_dtype = torch.float64 if world.device.type == "cpu" else torch.float32
    for group in optimizer.param_groups:
        if group.get("fused") and not isinstance(group["lr"], Tensor):
            group["lr"] = torch.tensor(group["lr"], dtype=rate_dtype, device=world.device)

    # A CUDA graph reuses its gradient buffers, so it can't accumulate into them.
    is_one_pass = world.size == 1 and not trainer.micro_batch_size
    mode = "reduce-overhead" if is_one_pass and world.device.type == "cuda" else None
    return cast(nn.Module, torch.compile(model, mode=mode))


def _breaks_in_channels_last(module: nn.Module) -> bool:
    """Return whether this is a strided 1x1 convolution with fewer channels than a vector holds.

    For one of those, oneDNN writes past its workspace and gives a wrong gradient:
    github.com/uxlfoundation/oneDNN/issues/6035.
    """
    return (
        isinstance(module, nn.Conv2d)
        and max(module.kernel_size) == 1
        and max(module.stride) > 1
        and module.in_channels < _VECTOR_CHANNELS * module.groups
    )


def _make_contiguous(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(tensor.contiguous() for tensor in inputs)
