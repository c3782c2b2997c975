"""Gather a sharded model's weights in bfloat16, while its shards stay in float32.

Under autocast alone, each layer makes a bfloat16 copy of its gathered weights, and keeps it for the
backward pass. Every rank would then hold the whole model after all.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy

# The inputs are left to autocast, since some, such as a diffusion's times, need their precision.
BF16_POLICY = MixedPrecisionPolicy(
    param_dtype=torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False
)


def has_float32_weights(model: nn.Module) -> bool:
    """Return whether all of a model's real weights are float32, as `BF16_POLICY` assumes."""
    weights = [p for p in model.parameters() if p.is_floating_point() or p.is_complex()]
    return all(weight.dtype == torch.float32 for weight in weights)


def run_norms_in_float32(model: nn.Module) -> None:
    """Give each layer whose parameters are all vectors, as a norm's are, float32 copies of them.

    Autocast leaves such layers alone, and their kernels refuse bfloat16 weights beside float32
    inputs or running statistics. The copies are small, and last for one call.
    """
    for module in model.modules():
        parameters = list(module.parameters(recurse=False))
        are_vectors = all(p.ndim == 1 and p.is_floating_point() for p in parameters)
        if parameters and are_vectors and not isinstance(module, FSDPModule):
            module.register_forward_pre_hook(_shadow_parameters, prepend=True)
            module.register_forward_hook(_uncover_parameters, always_call=True)


def _shadow_parameters(module: nn.Module, args: Any) -> None:
    """Python finds an instance's own attribute before it asks torch for a parameter."""
    for name, parameter in module.named_parameters(recurse=False):
        vars(module)[name] = parameter.float()


def _uncover_parameters(module: nn.Module, args: Any, output: Any) -> None:
    for name, _ in module.named_parameters(recurse=False):
        vars(module).pop(name, None)
