"""Parameter groups, chosen by name pattern."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from harness.errors import InputError, items, number, suggest, within


def matches(name: str, patterns: str | Iterable[str]) -> bool:
    return any(
        fnmatchcase(name, str(p)) for p in ([patterns] if isinstance(patterns, str) else patterns)
    )


def parameter_groups(
    model: nn.Module, rules: Mapping[str, Any] | None, settings: Collection[str]
) -> list[dict[str, Any]]:
    """A parameter goes to the first rule that matches it, or else to the group `default`.

    A rule has `match` (shell-style patterns), and may set `lr_scale` or any of `settings`.
    """
    everything = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not everything:
        raise InputError("", "the model has no parameters to train")
    if rules and not isinstance(rules, Mapping):
        raise InputError("groups", "must map names to rules: {head: {match: head.*, lr_scale: 10}}")
    left, groups = dict(everything), []
    for label, rule in (rules or {}).items():
        with within(f"groups.{label}"):
            patterns, options = _checked(rule, settings)
            for pattern in patterns:
                if not any(matches(name, [pattern]) for name in left):
                    hint = suggest(str(pattern).strip("*"), list(left)[:40])
                    raise InputError(
                        "match", f"{pattern} matches no parameter that is left. {hint}"
                    )
        names = [name for name in left if matches(name, patterns)]
        groups.append(
            {"name": label, "params": [left.pop(n) for n in names], "members": names, **options}
        )
    if left:
        groups.insert(0, {"name": "default", "params": list(left.values()), "members": list(left)})
    return groups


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
            number(key, value)
    patterns = rule["match"]
    return [patterns] if isinstance(patterns, str) else items("match", patterns), options
