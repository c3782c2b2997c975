"""Option files that come from other projects: the refusal gives the lines to write."""

from __future__ import annotations

from collections.abc import Mapping
from textwrap import indent
from typing import Any

import yaml

from harness.config.instantiate import locate_target, signature_parameters
from harness.errors import InputError

_NAMES = ("target", "class_path", "_component_", "cls")
_ARGUMENTS = ("params", "init_args")
_PORTS = {
    "LambdaWarmUpCosineScheduler": "ldm_cosine",
    "LambdaWarmUpCosineScheduler2": "ldm_cosine_cycles",
    "LambdaLinearScheduler": "ldm_linear_cycles",
    "ReduceLROnPlateau": "plateau",
}


def refuse_foreign(key: str, node: Mapping[str, Any]) -> None:
    """`node` is a config's section, such as `optimizer`."""
    spelling = next((name for name in _NAMES if isinstance(node.get(name), str)), None)
    if spelling and not node.get("_target_"):
        nested: Any = next((node[k] for k in _ARGUMENTS if isinstance(node.get(k), Mapping)), {})
        rest = {k: v for k, v in node.items() if k not in (spelling, "_target_", *_ARGUMENTS)}
        own = {"_target_": node[spelling], **rest, **nested}
        cause = f"has `{spelling}`, which Hydra calls `_target_`, with the arguments beside it"
        if key != "scheduler" or own["_target_"].startswith("harness."):
            raise InputError(key, f"{cause}. Write:\n{_lines(own)}")
        raise InputError(key, f"{cause}. {_as_a_factory(own)}")
    name = str(node.get("_target_") or "harness.")
    is_unknown = key == "scheduler" and not name.startswith("harness.")
    if is_unknown and "optimizer" in signature_parameters(locate_target(node, key)):
        raise InputError(key, f"{name} steps an optimizer by itself. {_as_a_factory(node)}")


def _as_a_factory(node: Mapping[str, Any]) -> str:
    if port := _PORTS.get(node["_target_"].rpartition(".")[2]):
        return f"Use scheduler={port}, which does the same"
    ours = {key: node[key] for key in ("interval", "offset") if key in node}
    own = {k: v for k, v in node.items() if k not in (*ours, "optimizer", "_partial_")}
    factory = {"_target_": node["_target_"], "_partial_": True} | own
    lines = {"_target_": "harness.schedules.Torch", "interval": "step", **ours, "factory": factory}
    return (
        "Write this, with `interval: epoch` if it was stepped once an epoch, as Lightning does "
        f"by default:\n{_lines(lines)}"
    )


def _lines(node: Mapping[str, Any]) -> str:
    return indent(yaml.safe_dump(node, sort_keys=False, allow_unicode=True), "  ").rstrip()
