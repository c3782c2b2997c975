"""Keep weight decay off norms and biases, as timm's optimizers and transformers' Trainer do."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn


def undecayed_parameters(model: nn.Module, named: Mapping[str, Tensor]) -> set[Tensor]:
    """Return the `named` parameters that are scalars, vectors or biases.

    So are those that a timm model lists in its `no_weight_decay`, such as a class token.
    """
    list_patterns = getattr(model, "no_weight_decay", None)
    patterns = ["*.bias"]
    if callable(list_patterns):
        patterns += list_patterns()
    undecayed = set()
    for name, parameter in named.items():
        if parameter.ndim <= 1 or any(fnmatchcase(name, pattern) for pattern in patterns):
            undecayed.add(parameter)
    return undecayed


def split_by_decay(
    groups: list[dict[str, Any]], pending_groups: dict[Tensor, str], undecayed: Collection[Tensor]
) -> tuple[list[dict[str, Any]], dict[Tensor, str]]:
    """Move each group's `undecayed` parameters to a new one. Return groups and pending groups.

    A new group has no weight decay, unless the user gave its source one. It names the configured
    group that it is `part_of`, and the one that it has the `rate_of`.
    """
    # If all of the default group's parameters are frozen, it is missing, yet some may join it.
    sources = list(groups)
    if not any(group["name"] == "default" for group in groups):
        sources.append({"name": "default", "params": [], "members": []})

    new_pending_groups = {}
    for parameter, name in pending_groups.items():
        new_pending_groups[parameter] = f"{name}_no_decay" if parameter in undecayed else name
    awaited_names = set(new_pending_groups.values())

    decayed_groups = []
    undecayed_groups = []
    for source in sources:
        name = source["name"]
        decayed_group = {**source, "params": [], "members": []}
        undecayed_group = {"weight_decay": 0.0, "part_of": name, **source, "rate_of": name}
        undecayed_group.update(name=f"{name}_no_decay", params=[], members=[])
        for parameter, member in zip(source["params"], source["members"], strict=True):
            group = undecayed_group if parameter in undecayed else decayed_group
            group["params"].append(parameter)
            group["members"].append(member)
        decayed_groups.append(decayed_group)
        undecayed_groups.append(undecayed_group)

    new_groups = []
    for group in decayed_groups + undecayed_groups:
        if group["params"] or group["name"] in awaited_names:
            new_groups.append(group)
    return new_groups, new_pending_groups
