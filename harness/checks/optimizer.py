"""Check an optimizer, and read from its signatures how it must be used."""

from __future__ import annotations

import inspect

import torch
from torch import nn
from torch.optim import Optimizer

from harness.engine.trainer import Trainer
from harness.errors import FullKeyError, InputError


def check_holds_the_model(optimizer: Optimizer, model: nn.Module) -> None:
    """Refuse an optimizer that was made for another model."""
    optimized = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if optimized.isdisjoint(model.parameters()):
        raise InputError("optimizer", "holds none of the model's parameters")


def check_precision(optimizer: Optimizer, model: nn.Module, trainer: Trainer) -> None:
    """Refuse an optimizer that can't train this model at `trainer.precision`."""
    if trainer.precision != "fp16":
        return

    if requires_closure(optimizer):
        cause = f"fp16's loss scaling can't serve {type(optimizer).__name__}'s closure. Use bf16"
        raise FullKeyError("trainer.precision", cause)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.dtype in (torch.float16, torch.bfloat16):
            cause = f"fp16 keeps the trained weights in float32, and {name} is {parameter.dtype}"
            raise FullKeyError("trainer.precision", f"{cause}. Convert it, or use bf16")


def requires_closure(optimizer: Optimizer) -> bool:
    """Return whether the optimizer's `step` has a `closure` with no default, as L-BFGS's has."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def argument_names(optimizer: Optimizer) -> set[str]:
    """Return the names of the arguments that the optimizer's class takes."""
    return set(inspect.signature(type(optimizer)).parameters)
