"""Step torch's fused Adam and AdamW by calling their kernel directly.

Each `optimizer.step()` collects, checks and regroups its tensors before one kernel call, which for
a small model takes a quarter of the update. The kernel and its arguments here are the same, so the
result is too, bit for bit. Whatever is out of the ordinary goes through `step()`.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch

_REGISTRY = import_module("torch.optim.optimizer")


class DirectStep:
    """Call it in place of `optimizer.step()`. It alone may use private names of torch."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        known = all(hasattr(torch, name) for name in ("_fused_adam_", "_fused_adamw_"))
        self._eligible = known and type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        self._checked: list[int] = []

    def __call__(self) -> None:
        optimizer = self._optimizer
        tensors = self._tensors() if self._eligible and not _is_watched(optimizer) else None
        if tensors is None:
            optimizer.step()
            return
        with torch.no_grad():
            for group, grads, means, squares, steps in tensors:
                decoupled = group["decoupled_weight_decay"]
                torch._foreach_add_(steps, 1)
                (torch._fused_adamw_ if decoupled else torch._fused_adam_)(
                    group["params"],
                    grads,
                    means,
                    squares,
                    [],
                    steps,
                    lr=group["lr"],
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    weight_decay=group["weight_decay"],
                    eps=group["eps"],
                    amsgrad=False,
                    maximize=group["maximize"],
                )

    def _tensors(self) -> list[list[Any]] | None:
        """Each group with its tensors, which are looked up anew: a hook may swap them."""
        groups, state, found = self._optimizer.param_groups, self._optimizer.state, []
        groups = [group for group in groups if group["params"]]
        if (sizes := [len(group["params"]) for group in groups]) != self._checked:
            self._eligible, self._checked = all(map(_takes_one_call, groups)), sizes
        for group in groups:
            rows = [
                (p.grad, own["exp_avg"], own["exp_avg_sq"], own["step"])
                for p in group["params"]
                if p.grad is not None and (own := state.get(p))
            ]
            if not self._eligible or len(rows) < len(group["params"]):
                return None
            found.append([group, *zip(*rows, strict=True)])
        return found


def _takes_one_call(group: dict[str, Any]) -> bool:
    uniform = len({(p.device, p.dtype) for p in group["params"]}) == 1
    return uniform and bool(group["fused"]) and not group["amsgrad"]


def _is_watched(optimizer: torch.optim.Optimizer) -> bool:
    """Whether anything hooks into `step`. If torch has moved these names, it may be."""
    try:
        return bool(
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _REGISTRY._global_optimizer_pre_hooks
            or _REGISTRY._global_optimizer_post_hooks
            or "step" in vars(optimizer)
        )
    except AttributeError:
        return True
