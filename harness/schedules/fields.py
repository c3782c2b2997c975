"""An optimizer's settings as flat numbers, in which `betas` is `beta1` and `beta2`."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any

_BETAS = {"beta1": 0, "beta2": 1}


def numeric_fields(group: Mapping[str, Any]) -> dict[str, float]:
    betas = group.get("betas")
    flat = {
        **group,
        **dict(zip(_BETAS, betas if isinstance(betas, list | tuple) else (), strict=False)),
    }
    return {
        name: float(value)
        for name, value in flat.items()
        if hasattr(value, "__float__")
        and not isinstance(value, bool)
        and not getattr(value, "ndim", 0)
    }


def peaks(optimizer: Any) -> dict[str, float]:
    """An optimizer's numeric settings. If no group has its default rate, the first's stands in."""
    fields, groups = numeric_fields(optimizer.defaults), optimizer.param_groups
    rates = [float(group["lr"]) for group in groups]
    if any(rates) and fields["lr"] not in rates and not any("lr_scale" in g for g in groups):
        groups[0]["peak_lr"] = next(filter(None, rates))  # there, it is saved with the scales
    optimizer.defaults["lr"] = fields["lr"] = groups[0].get("peak_lr", fields["lr"])
    return fields


def packed(fields: Mapping[str, float]) -> dict[str, Any]:
    """The inverse of `numeric_fields`."""
    group: dict[str, Any] = {name: value for name, value in fields.items() if name not in _BETAS}
    if "beta1" in fields:
        group["betas"] = (fields["beta1"], fields["beta2"])
    return group


def assign(group: MutableMapping[str, Any], name: str, value: float) -> None:
    if name in _BETAS and "betas" in group:
        group["betas"] = tuple(
            value if i == _BETAS[name] else beta for i, beta in enumerate(group["betas"])
        )
    elif hasattr(group[name], "fill_"):
        group[name].fill_(value)  # in place: compiled code holds on to this very tensor
    else:
        group[name] = value
