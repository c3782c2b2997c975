"""Divide a model's parameters into an optimizer's groups, by name pattern and by layer.

Besides torch's `params`, a group has a `name`, and the names of its parameters as `members`.
Frozen parameters are in no group. `pending_groups` maps each of those to the name of the group
that it will join if it is thawed.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor

from harness.errors import InputError, check_float, check_list, prefix_keys, suggest

# What torch.compile, DataParallel, parametrizations, pruning and weight norm add to a name.
_WRAPPER_AFFIXES = re.compile(
    r"\b(_orig_mod|module|parametrizations)\.|\.original\d*$|_(orig|g|v)$"
)
_MAX_SUGGESTED_NAMES = 40


def parameter_groups(
    named: Mapping[str, Tensor], rules: Mapping[str, Any] | None, settings: Collection[str]
) -> tuple[list[dict[str, Any]], dict[Tensor, str]]:
    """Return the groups that `rules` make of the `named` parameters, and the pending groups.

    A parameter goes to the first rule that matches it, or else to the group `default`, which comes
    first. A rule has `match` (shell-style patterns), and may set `lr_scale` or any of `settings`,
    which are the names of the optimizer's arguments.
    """
    if not any(parameter.requires_grad for parameter in named.values()):
        raise InputError("", "the model has no parameters to train")
    if rules and not isinstance(rules, Mapping):
        raise InputError("groups", "must map names to rules: {head: {match: head.*, lr_scale: 10}}")

    # A tied weight has several names, and goes by the first.
    unassigned: dict[Tensor, str] = {}
    for name, parameter in named.items():
        unassigned.setdefault(parameter, name)

    groups = []
    pending_groups: dict[Tensor, str] = {}
    for group_name, rule in (rules or {}).items():
        with prefix_keys(f"groups.{group_name}"):
            patterns, options = _parse_rule(rule, settings)
            members = _take_matching(patterns, unassigned, named)
        groups.append(_trainable_group(group_name, members) | options)
        pending_groups |= dict.fromkeys(_frozen(members), group_name)

    default_group = _trainable_group("default", unassigned)
    pending_groups |= dict.fromkeys(_frozen(unassigned), "default")
    if default_group["params"]:
        groups.insert(0, default_group)
    return groups, pending_groups


def split_by_depth(
    groups: list[dict[str, Any]],
    pending_groups: dict[Tensor, str],
    depths: Mapping[Tensor, int],
    decay: float,
) -> tuple[list[dict[str, Any]], dict[Tensor, str]]:
    """Split each group into one for each layer, and return the new groups and pending groups.

    `depths` gives how many layers lie above each parameter's. A layer's rate is `decay` times that
    of the layer above. Each new group names the one that it came from, as `part_of`.
    """
    # If all of the default group's parameters are frozen, it is missing, yet some may join it.
    groups_by_name: dict[str, Any] = {"default": {"params": [], "members": []}}
    for group in groups:
        groups_by_name[group["name"]] = group

    layer_groups = []
    pending_layer_groups: dict[Tensor, str] = {}
    for group_name, group in groups_by_name.items():
        frozen = [parameter for parameter, name in pending_groups.items() if name == group_name]
        group_depths = {depths.get(parameter, 0) for parameter in group["params"] + frozen}
        for depth in sorted(group_depths):
            layer_group = _restrict_to_depth(group, depths, depth)
            layer_group["name"] = f"{group_name}_{depth}_down" if depth else group_name
            layer_group["part_of"] = group_name
            layer_group["lr_scale"] = group.get("lr_scale", 1) * decay**depth
            layer_groups.append(layer_group)
            for parameter in frozen:
                if depths.get(parameter, 0) == depth:
                    pending_layer_groups[parameter] = layer_group["name"]
    return layer_groups, pending_layer_groups


def matching_parameters(
    pattern: str, candidates: Mapping[Tensor, str], named: Mapping[str, Tensor]
) -> list[Tensor]:
    """Return the `candidates` whose name fits a shell-style pattern, or refuse the pattern.

    If no name fits, their other names are tried: those that `named` has for a tied weight, and
    those that they had before they were wrapped or reparameterised.
    """
    matches = [parameter for parameter, name in candidates.items() if fnmatchcase(name, pattern)]
    if matches:
        return matches

    for name, parameter in named.items():
        unwrapped_name = _WRAPPER_AFFIXES.sub("", name)
        fits = fnmatchcase(name, pattern) or fnmatchcase(unwrapped_name, pattern)
        if fits and parameter in candidates:
            matches.append(parameter)
    if not matches:
        hint = suggest(pattern.strip("*"), list(candidates.values())[:_MAX_SUGGESTED_NAMES])
        raise InputError("match", f"{pattern} matches no parameter that is left. {hint}")
    return matches


def _parse_rule(rule: Any, settings: Collection[str]) -> tuple[Sequence[str], dict[str, Any]]:
    """Check a rule of `optimizer.groups`, and return its patterns and its other settings."""
    if not isinstance(rule, Mapping) or "match" not in rule:
        raise InputError("match", "is required: the patterns of the parameters' names")
    options = {key: value for key, value in rule.items() if key != "match"}
    allowed_keys = ["lr_scale", *settings]
    for key, value in options.items():
        if key == "lr":
            raise InputError(key, "the schedule sets the rate: use lr_scale")
        if key not in allowed_keys:
            hint = suggest(key, allowed_keys)
            raise InputError(key, f"is not a setting of this optimizer. {hint}")
        if key in ("lr_scale", "weight_decay", "momentum"):
            check_float(key, value)
    if isinstance(rule["match"], str):
        return [rule["match"]], options
    return check_list("match", rule["match"]), options


def _take_matching(
    patterns: Sequence[str], unassigned: dict[Tensor, str], named: Mapping[str, Tensor]
) -> dict[Tensor, str]:
    """Remove the parameters that fit any pattern from `unassigned`, and return them in order."""
    matches = set()
    for pattern in patterns:
        matches.update(matching_parameters(str(pattern), unassigned, named))
    taken = {}
    for parameter in list(unassigned):
        if parameter in matches:
            taken[parameter] = unassigned.pop(parameter)
    return taken


def _trainable_group(group_name: str, members: Mapping[Tensor, str]) -> dict[str, Any]:
    """Return a group of those `members` that are not frozen."""
    parameters = [parameter for parameter in members if parameter.requires_grad]
    names = [members[parameter] for parameter in parameters]
    return {"name": group_name, "params": parameters, "members": names}


def _frozen(members: Mapping[Tensor, str]) -> list[Tensor]:
    return [parameter for parameter in members if not parameter.requires_grad]


def _restrict_to_depth(
    group: Mapping[str, Any], depths: Mapping[Tensor, int], depth: int
) -> dict[str, Any]:
    """Return a copy of the group that has only its parameters at this depth."""
    parameters = []
    names = []
    for parameter, name in zip(group["params"], group["members"], strict=True):
        if depths.get(parameter, 0) == depth:
            parameters.append(parameter)
            names.append(name)
    return {**group, "params": parameters, "members": names}
