"""Refuse a `LightningModule` whose optimizer or training step would be passed over."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from harness.checks.task import is_overridden
from harness.engine.task import Task
from harness.errors import InputError
from harness.system.nested import named_leaves

log = logging.getLogger(__name__)

_PACKAGES = ("lightning", "pytorch_lightning")


def refuse_lightning_module(model: nn.Module, task: Task, is_new_run: bool) -> None:
    """Refuse a configured model with Lightning's methods. A run that has begun is only warned."""
    unused = []
    if _defines(model, "configure_optimizers"):
        unused.append("configure_optimizers")
    # A task of the user's own says what the loss is, and may well call the training step.
    if _defines(model, "training_step") and not is_overridden(task, "loss"):
        unused.append("training_step")
    if not unused:
        return

    cause = f"{type(model).__name__} is a LightningModule, and nothing calls its "
    cause += " or its ".join(unused)
    if not is_new_run:
        log.warning("model: %s", cause)
        return
    raise InputError("model", f"{cause}. {_lines_to_write(model, unused)}")


def _defines(model: nn.Module, method: str) -> bool:
    """Return whether the model is a LightningModule that has its own version of this method."""
    packages = [_package_of(base) for base in type(model).__mro__]
    function = getattr(type(model), method, None)
    if function is None or not any(package in _PACKAGES for package in packages):
        return False
    return _package_of(function) not in _PACKAGES


def _package_of(definition: object) -> str:
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def _lines_to_write(model: nn.Module, unused: list[str]) -> str:
    model_class = type(model)
    code = ["import harness"]
    overrides = []
    if "configure_optimizers" in unused:
        code.append(f"from {model_class.__module__} import {model_class.__name__}")
        code.append(f"class Model({model_class.__name__}):")
        code.append("    configure_optimizers = None")
        overrides.append("model._target_=from_lightning.Model")
        overrides += _optimizer_overrides(model)
    if "training_step" in unused:
        code.append("class Step(harness.Task):")
        code.append("    def loss(self, model, batch):")
        code.append("        return model.training_step(batch, self.engine_step)")
        overrides += ["task=custom", "task._target_=from_lightning.Step"]

    listing = "\n".join(f"  {line}" for line in code)
    return (
        "Here the config states the optimizer, its rate and its schedule, and a task gives the "
        f"loss. Write from_lightning.py:\n{listing}\nand use these overrides, with any schedule "
        f"as scheduler=NAME:\n  {' '.join(overrides)}"
    )


def _optimizer_overrides(model: Any) -> list[str]:
    """Return the overrides that give the module's optimizer, as far as it can be asked for that."""
    try:
        configured = model.configure_optimizers()
    except Exception:  # it may need Lightning's trainer
        configured = None
    optimizers = [leaf for _, leaf in named_leaves(configured, "") if isinstance(leaf, Optimizer)]
    if not optimizers:
        return ["optimizer=NAME", "optimizer.lr=RATE"]

    optimizer_class = type(optimizers[0])
    # torch.optim.sgd.SGD is known as torch.optim.SGD.
    module = optimizer_class.__module__
    if module.startswith("torch.optim."):
        module = "torch.optim"
    overrides = ["optimizer=custom", f"optimizer._target_={module}.{optimizer_class.__name__}"]
    overrides += _setting_overrides(optimizers[0].defaults, optimizer_class)
    if not isinstance(configured, Optimizer):  # it comes with a scheduler, or with others
        return overrides
    return [*overrides, "scheduler=constant"]


def _setting_overrides(settings: Mapping[str, Any], optimizer_class: type) -> list[str]:
    """Return an override for the rate, and for each number that is not the class's default."""
    arguments = inspect.signature(optimizer_class).parameters
    overrides = []
    for key, value in settings.items():
        if key == "lr":
            overrides.append(f"optimizer.lr={float(value)}")
        elif key not in arguments or value == arguments[key].default:
            continue
        elif isinstance(value, int | float):
            overrides.append(f"+optimizer.{key}={str(value).lower()}")
        elif isinstance(value, tuple):
            overrides.append(f"'+optimizer.{key}=[{','.join(map(str, value))}]'")
    return overrides
