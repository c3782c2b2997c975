"""Train and eval mode. A switch goes through each module's own `train()`, which may do more."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from harness.system.tensors import local_shard


def in_eval(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if not module.training]


def set_modes(model: nn.Module, evaluated: Collection[str]) -> None:
    """Put the modules named in eval mode, and the others in train mode."""
    evaluated = set(evaluated)
    for name, module in model.named_modules():  # a parent first, since it switches its children
        if module.training == (name in evaluated):
            module.eval() if name in evaluated else module.train()


def switches_itself(module: nn.Module) -> bool:
    """Whether it has a `train` or `eval` that may rewrite weights, as merging an adapter does."""
    owners = (getattr(getattr(module, name), "__module__", "") for name in ("train", "eval"))
    return not all(owner.startswith(("torch.", "transformers.")) for owner in owners)


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Those in its state dict. The others are caches."""
    buffers = {n: b for n, b in model.named_buffers() if not nn.parameter.is_lazy(b)}
    saved = model.state_dict(keep_vars=True) if buffers else {}
    return {name: buffer for name, buffer in buffers.items() if name in saved}


@contextmanager
def evaluating(model: nn.Module, exposed: Iterable[Tensor] = ()) -> Iterator[None]:
    """Eval mode, after which modes, buffers and weights are as they were, bit for bit.

    Of the weights, only those `exposed` are watched, and those that a change of mode may rewrite.
    """
    evaluated = in_eval(model)
    trainable = [(p, p.requires_grad) for p in model.parameters()]
    buffers = {name: (b, b.detach().clone()) for name, b in saved_buffers(model).items()}
    # An embedding with `max_norm` rescales the rows that it looks up.
    restless = (m for m in model.modules() if switches_itself(m) or getattr(m, "max_norm", None))
    exposed = {*exposed, *(p for module in restless for p in module.parameters())}
    weights = [
        (p, local_shard(p).to("cpu", copy=True)) for p in exposed if not nn.parameter.is_lazy(p)
    ]
    model.eval()
    try:
        yield
    finally:
        set_modes(model, evaluated)
        with torch.no_grad():
            for parameter, required in trainable:
                parameter.requires_grad = required
            for weight, value in weights:
                if not equal(local_shard(weight).cpu(), value):  # an expanded one can't be written
                    local_shard(weight).copy_(value)
            for name, buffer in saved_buffers(model).items():
                same, value = buffers.get(name, (None, buffer))
                if buffer is same and buffer.shape != value.shape:
                    buffer.resize_(value.shape).copy_(value)
                elif buffer.shape == value.shape and not equal(buffer, value):
                    buffer.copy_(value)


def equal(a: Tensor, b: Tensor) -> bool:
    if a.layout != torch.strided or b.layout != torch.strided:
        return a.layout == b.layout  # sparse tensors can't be compared, and seldom change
    return a.device == b.device and torch.equal(a, b)
