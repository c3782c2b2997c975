"""From the `optimizer` section to an optimizer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from harness.config.instantiate import built, parameters, target
from harness.errors import flag, within
from harness.optim.groups import parameter_groups


def build_optimizer(node: Mapping[str, Any], model: nn.Module) -> torch.optim.Optimizer:
    kind = target(node, "optimizer")
    accepted = parameters(kind)
    settings = list(accepted)[1:]
    for key in node.keys() & accepted.keys():
        if isinstance(accepted[key].default, bool):
            flag(f"optimizer.{key}", node[key])
    with within("optimizer"):
        groups = parameter_groups(model, node.get("groups"), settings)
    options = {key: value for key, value in node.items() if key != "groups"}
    options["lr"] = 1.0 if options.get("lr") is None else options["lr"]
    if options.get("betas"):
        options["betas"] = tuple(map(float, options["betas"]))
    sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
    real = all(p.is_floating_point() for group in groups for p in group["params"])
    # Not SGD: fused, its momentum is uninitialised memory if the first update overflows, and it
    # fails on a parameter whose first gradient comes late.
    adam = kind in (torch.optim.Adam, torch.optim.AdamW)
    fusable = adam and real and not sparse and not options.get("foreach")
    return built(torch.optim.Optimizer, options, "optimizer", groups, fused=fusable or None)
