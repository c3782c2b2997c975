"""Step torch's fused Adam and AdamW by calling their kernel directly.

Each `optimizer.step()` collects, checks and regroups its tensors before one kernel call, which for
a small model takes a quarter of the update. The kernel and its arguments here are the same, so the
result is too, bit for bit. Whatever is out of the ordinary goes through `step()`.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

_REGISTRY = import_module("torch.optim.optimizer")
"""The module in which torch keeps the step hooks that apply to every optimizer."""


class _KernelCall(NamedTuple):
    """A parameter group, and the tensors that the kernel takes for it."""

    group: dict[str, Any]
    grads: list[Tensor]
    exp_avgs: list[Tensor]
    exp_avg_sqs: list[Tensor]
    steps: list[Tensor]


class DirectStep:
    """A faster `optimizer.step` for any optimizer: call it in that method's place."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        has_kernels = hasattr(torch, "_fused_adam_") and hasattr(torch, "_fused_adamw_")
        self._is_eligible = has_kernels and type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        self._checked_sizes: list[int] = []

    def __call__(self) -> None:
        """Make one step, through the kernel if that is safe."""
        calls = None
        if self._is_eligible and not _has_step_hooks(self._optimizer):
            calls = self._kernel_calls()
        if calls is None:
            self._optimizer.step()
            return
        with torch.no_grad():
            for call in calls:
                _run_kernel(call)

    def _kernel_calls(self) -> list[_KernelCall] | None:
        """Return one call for each group, or None if `step()` is needed, as for the first update.

        The tensors are looked up anew each time, since a hook may swap them.
        """
        groups = [group for group in self._optimizer.param_groups if group["params"]]
        sizes = [len(group["params"]) for group in groups]
        if sizes != self._checked_sizes:  # check the groups once, and again if their sizes change
            self._checked_sizes = sizes
            self._is_eligible = all(_fits_one_call(group) for group in groups)
        if not self._is_eligible:
            return None

        states = self._optimizer.state
        calls = []
        for group in groups:
            grads, exp_avgs, exp_avg_sqs, steps = [], [], [], []
            for parameter in group["params"]:
                grad = parameter.grad
                state = states.get(parameter)
                if grad is None or not state:
                    return None
                grads.append(grad)
                exp_avgs.append(state["exp_avg"])
                exp_avg_sqs.append(state["exp_avg_sq"])
                steps.append(state["step"])
            calls.append(_KernelCall(group, grads, exp_avgs, exp_avg_sqs, steps))
        return calls


def _run_kernel(call: _KernelCall) -> None:
    group = call.group
    kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
    torch._foreach_add_(call.steps, 1)
    kernel(
        group["params"],
        call.grads,
        call.exp_avgs,
        call.exp_avg_sqs,
        [],  # AMSGrad's maxima
        call.steps,
        lr=group["lr"],
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
        amsgrad=False,
        maximize=group["maximize"],
    )


def _fits_one_call(group: dict[str, Any]) -> bool:
    """Return whether `step()` would update this whole group with the call in `_run_kernel`."""
    kinds = {(parameter.device, parameter.dtype) for parameter in group["params"]}
    return len(kinds) == 1 and bool(group["fused"]) and not group["amsgrad"]


def _has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether anything hooks into `step` or has wrapped it."""
    try:
        return bool(
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _REGISTRY._global_optimizer_pre_hooks
            or _REGISTRY._global_optimizer_post_hooks
            or "step" in vars(optimizer)
        )
    except AttributeError:  # torch has moved these private names, so there is no telling
        return True
