"""Switch a model between train and eval mode, and leave no trace of it.

A switch goes through each module's own `train()` or `eval()`, which may do more than set a flag.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn

from harness.system.copy_on_write import preserve_weights
from harness.system.tensors import tensors_equal

_BATCH_NORMS = (
    nn.BatchNorm1d,
    nn.BatchNorm2d,
    nn.BatchNorm3d,
    nn.SyncBatchNorm,
    nn.LazyBatchNorm1d,
    nn.LazyBatchNorm2d,
    nn.LazyBatchNorm3d,
)


def modules_in_eval(model: nn.Module) -> list[str]:
    """Return the names of the modules that are in eval mode."""
    return [name for name, module in model.named_modules() if not module.training]


def set_modes(model: nn.Module, in_eval: Collection[str]) -> None:
    """Put the modules named by `in_eval` in eval mode, and all others in train mode."""
    in_eval = set(in_eval)
    # A parent comes before its children, whose modes its own switch changes.
    for name, module in model.named_modules():
        if name in in_eval and module.training:
            module.eval()
        elif name not in in_eval and not module.training:
            module.train()


def training_batch_norms(model: nn.Module) -> list[nn.BatchNorm1d]:
    """Return the batch norms, of any kind, that are in train mode."""
    norms = [module for module in model.modules() if isinstance(module, _BATCH_NORMS)]
    return [cast(nn.BatchNorm1d, norm) for norm in norms if norm.training]


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that the model's state dict holds. The others are caches."""
    buffers = {name: b for name, b in model.named_buffers() if not nn.parameter.is_lazy(b)}
    if not buffers:
        return {}
    saved = model.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in buffers.items() if name in saved}


@contextmanager
def eval_mode(model: nn.Module, weights_at_risk: Iterable[Tensor]) -> Iterator[None]:
    """Put a model in eval mode, and afterwards put back all that may have changed, bit for bit.

    That is its modes, its buffers, which parameters are frozen, and the values of
    `weights_at_risk`.
    """
    in_eval = modules_in_eval(model)
    requires_grad = {parameter: parameter.requires_grad for parameter in model.parameters()}
    buffers = persistent_buffers(model)
    buffer_values = {name: buffer.detach().clone() for name, buffer in buffers.items()}
    with preserve_weights(weights_at_risk):
        model.eval()
        try:
            yield
        finally:
            set_modes(model, in_eval)
            with torch.no_grad():
                for parameter, required in requires_grad.items():
                    parameter.requires_grad = required
                _restore_buffers(model, buffers, buffer_values)


def _restore_buffers(
    model: nn.Module, originals: Mapping[str, Tensor], values: Mapping[str, Tensor]
) -> None:
    """A buffer that is new, or was replaced by one of another shape, is left as it is."""
    for name, buffer in persistent_buffers(model).items():
        if name not in values:
            continue
        value = values[name]
        if buffer.shape == value.shape:
            if not tensors_equal(buffer, value):
                buffer.copy_(value)
        elif buffer is originals[name]:  # it was resized in place
            buffer.resize_(value.shape).copy_(value)
