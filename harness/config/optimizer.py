"""Build an optimizer, with its parameter groups, from a config's `optimizer` section."""

from __future__ import annotations

import logging
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from harness.config.instantiate import instantiate_as, locate_target, signature_parameters
from harness.engine.train_state import TrainState
from harness.errors import InputError, check_bool, join_names, prefix_keys
from harness.optim.groups import parameter_groups, split_by_depth
from harness.optim.weight_decay import split_by_decay, undecayed_parameters

log = logging.getLogger(__name__)

_OUR_KEYS = ("groups", "head", "decay_norms_and_biases")
"""These keys of the section are no arguments of the optimizer."""


class BuiltOptimizer(NamedTuple):
    """An optimizer, and what it will need when a frozen parameter is thawed."""

    optimizer: Optimizer
    pending_groups: Mapping[Tensor, str]
    """For each frozen parameter, the name of the group that it will join."""


def build_optimizer(
    section: Mapping[str, Any],
    state: TrainState,
    decays_by_default: bool,
    foreign: Container[Tensor] = (),
) -> BuiltOptimizer:
    """Return the optimizer that `section` describes, over the model's and the task's parameters.

    `decays_by_default` stands for `decay_norms_and_biases` where that is null. The `foreign`
    parameters are left to other optimizers.
    """
    named = {name: p for name, p in parameters_to_train(state).items() if p not in foreign}
    _log_parameters_of_the_task(state, named)
    factory = locate_target(section, "optimizer")
    arguments = signature_parameters(factory)
    for key, value in section.items():
        if key in arguments and isinstance(arguments[key].default, bool):
            check_bool(f"optimizer.{key}", value)

    group_settings = list(arguments)[1:]  # the first argument takes the parameters
    with prefix_keys("optimizer"):
        groups, pending_groups = parameter_groups(named, section.get("groups"), group_settings)
    options = {key: value for key, value in section.items() if key not in _OUR_KEYS}

    # A factory that names `layer_decay`, as timm's does, applies it by itself.
    if options.get("layer_decay") is None or "layer_decay" not in arguments:
        decay = options.pop("layer_decay", None)
        if decay:
            layer_depths = _layer_depths(state)
            groups, pending_groups = split_by_depth(groups, pending_groups, layer_depths, decay)
            _log_layer_decay(max(layer_depths.values()), decay)

    has_weight_decay = "weight_decay" in arguments or "weight_decay" in section
    decays_all = section.get("decay_norms_and_biases")
    if decays_all is None:
        decays_all = decays_by_default or not has_weight_decay
    elif not has_weight_decay:
        cause = "has no effect, since this optimizer has no weight_decay"
        raise InputError("optimizer.decay_norms_and_biases", cause)
    if not decays_all:
        undecayed = undecayed_parameters(state.model, named)
        groups, pending_groups = split_by_decay(groups, pending_groups, undecayed)

    if options.get("lr") is None:  # the schedule states its own rates, and overwrites this
        options["lr"] = 1.0
    if options.get("betas"):
        options["betas"] = tuple(float(beta) for beta in options["betas"])

    parameters = [parameter for group in groups for parameter in group["params"]]
    parameters.extend(pending_groups)
    fused = True if _can_fuse(factory, options, parameters, state) else None
    optimizer = instantiate_as(Optimizer, options, "optimizer", groups, fused=fused)
    return BuiltOptimizer(optimizer, pending_groups)


def parameters_to_train(state: TrainState) -> dict[str, Tensor]:
    """Return the model's parameters and the task's, but not a teacher's: a module in eval mode."""
    in_model = set(state.model.parameters())
    teachers: set[Tensor] = set()
    for module in state.task_modules.modules():
        if not module.training:
            teachers.update(module.parameters(recurse=False))
    teachers -= in_model

    return {name: p for name, p in state.parameters(aliases=True).items() if p not in teachers}


def _log_parameters_of_the_task(state: TrainState, named: Mapping[str, Tensor]) -> None:
    in_model = set(state.model.parameters())
    of_the_task = [name for name, p in named.items() if p not in in_model and p.requires_grad]
    if of_the_task:
        log.info("training the task's parameters too: %s", join_names(of_the_task))


def _layer_depths(state: TrainState) -> dict[Tensor, int]:
    """Return how many layers lie above each parameter's own: 0 for the head."""
    named = dict(state.model.named_parameters())
    depths: dict[Tensor, int] = {}
    for depth, names in enumerate(reversed(state.task.engine_findings.layers or ())):
        depths.update({named[name]: depth for name in names if name in named})
    return depths


def _log_layer_decay(deepest: int, decay: float) -> None:
    log.info(
        "layer_decay: %d layers, from the head at the full rate to the first at %.3g of it",
        deepest + 1,
        decay**deepest,
    )


def _can_fuse(
    factory: object, options: Mapping[str, Any], parameters: Iterable[Tensor], state: TrainState
) -> bool:
    """Return whether torch's fused kernel is safe to use, where the config does not say."""
    # Not SGD: fused, its momentum is uninitialised memory if the first update overflows, and it
    # fails on a parameter whose first gradient comes late.
    if factory not in (torch.optim.Adam, torch.optim.AdamW) or options.get("foreach"):
        return False
    modules = [*state.model.modules(), *state.task_modules.modules()]
    if any(getattr(module, "sparse", False) is True for module in modules):
        return False
    return all(_is_real_and_dense(parameter) for parameter in parameters)


def _is_real_and_dense(parameter: Tensor) -> bool:
    """The fused kernel takes real numbers, and reads them as one block of memory."""
    is_dense = torch.empty_like(parameter, device="meta").stride() == parameter.stride()
    return is_dense and not parameter.is_complex()
