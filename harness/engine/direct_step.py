"""Step torch's fused Adam and AdamW by calling their kernel directly.

Each `optimizer.step()` collects, checks and regroups its tensors before one kernel call, which for
a small model takes a quarter of the update. The kernel and its arguments here are the same, so the
result is too, bit for bit. Whatever is out of the ordinary goes through `step()`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks


class DirectStep:
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._eligible = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        self._state: object = None
        self._tensors: list[tuple[list[Tensor], ...]] = []

    def __call__(self) -> None:
        optimizer = self._optimizer
        groups = optimizer.param_groups
        gradients: list[Any] = [[p.grad for p in group["params"]] for group in groups]
        if not (self._eligible and self._is_ordinary(gradients)):
            optimizer.step()
            if self._eligible:
                self._collect()
            return
        for group, grads, (params, means, squares, steps) in zip(
            groups, gradients, self._tensors, strict=True
        ):
            kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
            with torch.no_grad():
                torch._foreach_add_(steps, 1)
                kernel(
                    params,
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

    def _is_ordinary(self, gradients: list[list[Tensor | None]]) -> bool:
        optimizer = self._optimizer
        return (
            optimizer.state is self._state  # loading a checkpoint replaces it
            and len(optimizer.state) == sum(map(len, gradients))
            and len(gradients) == len(self._tensors)
            and all(gradient is not None for group in gradients for gradient in group)
            and not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
            and not (_global_optimizer_pre_hooks or _global_optimizer_post_hooks)
            and "step" not in vars(optimizer)
        )

    def _collect(self) -> None:
        optimizer, self._tensors = self._optimizer, []
        for group in optimizer.param_groups:
            params, states = group["params"], [optimizer.state.get(p) for p in group["params"]]
            uniform = len({(p.device, p.dtype) for p in params}) == 1
            if not (group["fused"] and uniform and all(states)) or group["amsgrad"]:
                self._eligible = False
                return
            columns = (
                [state[key] for state in states if state]
                for key in ("exp_avg", "exp_avg_sq", "step")
            )
            self._tensors.append((list(params), *columns))
        self._state = optimizer.state
