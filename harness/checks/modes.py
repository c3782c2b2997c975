"""Decide which modules start training in train mode, and which stay in eval mode."""

from __future__ import annotations

import logging
from collections.abc import Collection

from harness.checks.samples import Samples
from harness.engine.modes import modules_in_eval, set_modes
from harness.engine.train_state import TrainState

log = logging.getLogger(__name__)

_ROOT = ""
"""The name of the model itself among its modules."""


def set_training_modes(state: TrainState, samples: Samples) -> tuple[str, ...]:
    """Call `model.train()`, and put back in eval mode the parts that their owner had put there.

    Returns the names of the outermost of those parts.
    """
    model = state.model
    with state.task_state.preserve():
        staying = _deliberately_in_eval(state, samples)
        model.train()
        # The model's own `train()` may have left more in eval mode.
        set_modes(model, staying | set(modules_in_eval(model)))

    outermost = [name for name in modules_in_eval(model) if _is_outermost(name, staying)]
    if _ROOT in staying:
        log.warning(
            "the model is in eval mode but for some parts, and stays so. To train it all with "
            "dropout and batch statistics, call its train() first"
        )
    return tuple(outermost)


def restore_training_modes(state: TrainState, eval_modules: Collection[str]) -> None:
    """Do what `set_training_modes` did when it returned `eval_modules`."""
    model = state.model
    staying = set()
    for name in modules_in_eval(model):
        if any(_is_inside(name, part) for part in eval_modules):
            staying.add(name)
    with state.task_state.preserve():
        model.train()
        set_modes(model, staying | set(modules_in_eval(model)))


def _deliberately_in_eval(state: TrainState, samples: Samples) -> set[str]:
    in_eval = set(modules_in_eval(state.model))
    is_all_in_eval = len(in_eval) == len(list(state.model.modules()))
    if not in_eval or is_all_in_eval:  # nobody means to train a whole model in eval mode
        return set()
    for loaded in _left_in_eval_by_a_loader(state, samples):
        in_eval = {name for name in in_eval if not _is_inside(name, loaded)}
    return in_eval


def _left_in_eval_by_a_loader(state: TrainState, samples: Samples) -> list[str]:
    """Return the parts that are in eval mode only because `from_pretrained` ends with `eval()`.

    Such a part stays in eval mode only if it is a teacher, which shows in its getting no gradient.
    """
    model = state.model
    loaded = {}
    for name, module in model.named_modules():
        if vars(module).get("name_or_path") and not module.training:
            loaded[name] = list(module.parameters())
    if _ROOT in loaded or (loaded and hasattr(model, "peft_config")):
        return [_ROOT]
    if not any(p.requires_grad for parameters in loaded.values() for p in parameters):
        return []

    with state.eval_mode(model):
        samples.loss(state).backward()
    trained = []
    for name, parameters in loaded.items():
        if any(parameter.grad is not None for parameter in parameters):
            trained.append(name)
    model.zero_grad()
    if trained:
        log.info("from_pretrained left %s in eval mode. It trains in train mode", trained[0])
    return trained


def _is_inside(name: str, part: str) -> bool:
    return part in (_ROOT, name) or name.startswith(f"{part}.")


def _is_outermost(name: str, names: Collection[str]) -> bool:
    parent = name.rpartition(".")[0]
    return name in names and (name == _ROOT or parent not in names)
