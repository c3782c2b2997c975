"""Treat the copies that FSDP gathers for a pass as the parameters that they stand for.

Sharding replaces each parameter, and a pass then computes with yet another tensor. Neither has the
original's gradient hooks, and what a pass writes to its copy never reaches the shards.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from harness.distributed.paths import cannot_shard


@contextmanager
def keep_gradient_hooks(model: nn.Module) -> Iterator[None]:
    """Give each parameter's hooks to the one that replaces it inside this block.

    They share the dicts that hold the hooks, so a hook's handle can still remove it.
    """
    hooks = {}
    for name, parameter in model.named_parameters():
        hooks[name] = (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)
    yield
    for name, parameter in model.named_parameters():
        before_accumulating, after_accumulating = hooks[name]
        if before_accumulating is not None:
            parameter._backward_hooks = before_accumulating
        if after_accumulating is not None:  # FSDP calls these itself
            parameter._post_accumulate_grad_hooks = after_accumulating


def forward_gradient_hooks(sharded: Tensor, gathered: Tensor) -> None:
    """Have a gathered copy's gradient go through whatever hooks its parameter has by then."""
    gathered.register_hook(partial(_run_hooks, sharded))


def _run_hooks(sharded: Tensor, gradient: Tensor | None) -> Tensor | None:
    if gradient is None or not sharded._backward_hooks:
        return None
    result = gradient.to(sharded.dtype)  # the copy may be in bfloat16
    for hook in list(sharded._backward_hooks.values()):
        changed = hook(result)
        if changed is not None:
            result = changed
    return result.to(gradient.dtype)


def gathered_parameters(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's parameters by name, without those of blocks that are not gathered now."""
    return {name: p for name, p in module.named_parameters() if not isinstance(p, DTensor)}


class WriteCheck:
    """Refuses a module whose forward pass changes its weights, as a momentum encoder's does.

    Reading the weights waits for the device, so only calls 1, 2, 4, 8 and so on are checked.
    """

    def __init__(self) -> None:
        self._calls = 0
        self._culprit = ""
        self._sums: dict[str, Tensor] = {}

    def before_call(self, module: nn.Module, args: Any) -> None:
        """Note the weights, once they are gathered."""
        self._sums = {}
        if not module.training:
            return
        self._calls += 1
        if self._calls.bit_count() == 1:
            self._sums = _checksums(module)

    def after_call(self, module: nn.Module, args: Any, output: Any) -> None:
        """Compare the weights, before they are freed."""
        if not self._sums:
            return
        for name, checksum in _checksums(module).items():
            if name in self._sums and checksum != self._sums[name]:
                self._culprit = f"the parameter {name} of a {type(module).__name__}"

    def refuse_if_written(self) -> None:
        """Call this between passes. An error within one would leave FSDP halfway through it."""
        if self._culprit:
            raise cannot_shard(
                f"a forward pass that changes {self._culprit}, since that change would be lost. "
                "Make it a buffer, or change it in a hook"
            )


def _checksums(module: nn.Module) -> dict[str, Tensor]:
    """Sum each weight's bits as whole numbers, which neither rounds nor minds a NaN."""
    sums = {}
    for name, weight in gathered_parameters(module).items():
        word = torch.int16 if weight.element_size() > 1 else torch.uint8
        sums[name] = weight.detach().reshape(-1).view(word).sum(dtype=word)
    return sums
