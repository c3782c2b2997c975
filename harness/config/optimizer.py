"""From the `optimizer` section to an optimizer."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from harness.config.instantiate import instantiate_as, locate_target, signature_parameters
from harness.engine.train_state import TrainState
from harness.errors import check_bool, join_names, prefix_keys
from harness.optim.groups import parameter_groups, split_by_depth
from harness.optim.layers import depths

log = logging.getLogger(__name__)


def build_optimizer(
    node: Mapping[str, Any], train_state: TrainState
) -> tuple[torch.optim.Optimizer, dict[Tensor, str]]:
    """It, and the group that each frozen parameter will join if it is thawed."""
    model, named = train_state.model, _to_train(train_state)
    kind = locate_target(node, "optimizer")
    accepted = signature_parameters(kind)
    settings = list(accepted)[1:]
    for key in node.keys() & accepted.keys():
        if isinstance(accepted[key].default, bool):
            check_bool(f"optimizer.{key}", node[key])
    with prefix_keys("optimizer"):
        groups, homes = parameter_groups(named, node.get("groups"), settings)
    options = {key: value for key, value in node.items() if key != "groups"}
    # A factory that names this argument, as timm's does, applies it by itself.
    is_ours = options.get("layer_decay") is None or "layer_decay" not in accepted
    if is_ours and (decay := options.pop("layer_decay", None)):
        groups, homes = split_by_depth(groups, homes, layers := depths(model), decay)
        log.info(
            "layer_decay: %d layers, from the head at the full rate to the first at %.3g of it",
            *(1 + max(layers.values()), decay ** max(layers.values())),
        )
    options["lr"] = 1.0 if options.get("lr") is None else options["lr"]
    if options.get("betas"):
        options["betas"] = tuple(map(float, options["betas"]))
    sparse = any(
        getattr(module, "sparse", False) is True
        for root in (model, train_state.held)
        for module in root.modules()
    )
    real = all(map(_is_fusable, [*homes, *(p for group in groups for p in group["params"])]))
    # Not SGD: fused, its momentum is uninitialised memory if the first update overflows, and it
    # fails on a parameter whose first gradient comes late.
    adam = kind in (torch.optim.Adam, torch.optim.AdamW)
    fusable = adam and real and not sparse and not options.get("foreach")
    return instantiate_as(
        torch.optim.Optimizer, options, "optimizer", groups, fused=fusable or None
    ), homes


def _to_train(train_state: TrainState) -> dict[str, Tensor]:
    """The model's parameters and the task's, but for a module that the task holds in eval mode."""
    own = set(train_state.model.parameters())
    resting = (module for module in train_state.held.modules() if not module.training)
    teachers = {p for module in resting for p in module.parameters(recurse=False)} - own
    named = {n: p for n, p in train_state.parameters(aliases=True).items() if p not in teachers}
    if held := [name for name, p in named.items() if p not in own and p.requires_grad]:
        log.info("training the task's parameters too: %s", join_names(held))
    return named


def _is_fusable(parameter: Tensor) -> bool:
    """The fused kernel takes real numbers, and reads them as one block of memory."""
    dense = torch.empty_like(parameter, device="meta").stride() == parameter.stride()
    return dense and not parameter.is_complex()
