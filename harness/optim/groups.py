"""Parameter groups, chosen by name pattern."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor

from harness.errors import InputError, check_float, check_list, prefix_keys, suggest

_WRAPPING = re.compile(r"\b(_orig_mod|module|parametrizations)\.|\.original\d*$|_(orig|g|v)$")


def matches(name: str, patterns: str | Iterable[str]) -> bool:
    return any(
        fnmatchcase(name, str(p)) for p in ([patterns] if isinstance(patterns, str) else patterns)
    )


def parameter_groups(
    named: Mapping[str, Tensor], rules: Mapping[str, Any] | None, settings: Collection[str]
) -> tuple[list[dict[str, Any]], dict[Tensor, str]]:
    """The groups, and the name of the one that each frozen parameter will join if it is thawed.

    A parameter goes to the first rule that matches it, or else to the group `default`. A rule has
    `match` (shell-style patterns), and may set `lr_scale` or any of `settings`.
    """
    if not any(p.requires_grad for p in named.values()):
        raise InputError("", "the model has no parameters to train")
    if rules and not isinstance(rules, Mapping):
        raise InputError("groups", "must map names to rules: {head: {match: head.*, lr_scale: 10}}")
    left: dict[Tensor, str] = {}
    for name, parameter in named.items():
        left.setdefault(parameter, name)
    groups, homes = [], {}

    def group(label: str, members: Iterable[Tensor]) -> dict[str, Any]:
        names = {p: left.pop(p) for p in list(members)}
        homes.update({p: label for p in names if not p.requires_grad})
        trained = [p for p in names if p.requires_grad]
        return {"name": label, "params": trained, "members": [names[p] for p in trained]}

    for label, rule in (rules or {}).items():
        with prefix_keys(f"groups.{label}"):
            patterns, options = _checked(rule, settings)
            taken = {
                p for pattern in patterns for p in matching_parameters(str(pattern), left, named)
            }
        groups.append(group(label, (p for p in left if p in taken)) | options)
    default = group("default", left)
    return [default, *groups] if default["params"] else groups, homes


def split_by_depth(
    groups: list[dict[str, Any]],
    homes: dict[Tensor, str],
    depths: Mapping[Tensor, int],
    decay: float,
) -> tuple[list[dict[str, Any]], dict[Tensor, str]]:
    """Split each group into one a layer, whose rate is `decay` times that of the layer above."""
    rules: dict[str, Any] = {"default": {"params": [], "members": []}} | {
        group["name"]: group for group in groups
    }
    split, new_homes = [], dict[Tensor, str]()
    for label, rule in rules.items():
        frozen = [p for p, home in homes.items() if home == label]
        for depth in sorted({depths.get(p, 0) for p in (*rule["params"], *frozen)}):
            name = f"{label}_{depth}_down" if depth else label
            pairs = zip(rule["params"], rule["members"], strict=True)
            own = {member: p for p, member in pairs if depths.get(p, 0) == depth}
            scale = rule.get("lr_scale", 1) * decay**depth
            members = {"params": list(own.values()), "members": list(own)}
            split.append({**rule, **members, "name": name, "part_of": label, "lr_scale": scale})
            new_homes |= {p: name for p in frozen if depths.get(p, 0) == depth}
    return split, new_homes


def matching_parameters(
    pattern: str, left: Mapping[Tensor, str], named: Mapping[str, Tensor]
) -> list[Tensor]:
    """Those of `left` whose name fits. If none does, their other names are tried: a tied weight's,
    and those that they had before they were wrapped or reparameterised."""
    found = [p for p, name in left.items() if fnmatchcase(name, pattern)] or [
        p
        for name, p in named.items()
        if p in left and any(fnmatchcase(own, pattern) for own in (name, _WRAPPING.sub("", name)))
    ]
    if not found:
        hint = suggest(pattern.strip("*"), list(left.values())[:40])
        raise InputError("match", f"{pattern} matches no parameter that is left. {hint}")
    return found


def _checked(rule: Any, settings: Collection[str]) -> tuple[Iterable[str], dict[str, Any]]:
    if not isinstance(rule, Mapping) or "match" not in rule:
        raise InputError("match", "is required: the patterns of the parameters' names")
    options = {key: value for key, value in rule.items() if key != "match"}
    for key, value in options.items():
        if key == "lr":
            raise InputError(key, "the schedule sets the rate: use lr_scale")
        if key != "lr_scale" and key not in settings:
            raise InputError(
                key, f"is not a setting of this optimizer. {suggest(key, ['lr_scale', *settings])}"
            )
        if key in ("lr_scale", "weight_decay", "momentum"):
            check_float(key, value)
    patterns = rule["match"]
    return [patterns] if isinstance(patterns, str) else check_list("match", patterns), options
