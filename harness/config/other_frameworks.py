"""An option file that was written for another framework is refused with the lines to write."""

from __future__ import annotations

from collections.abc import Mapping
from textwrap import indent
from typing import Any

import yaml

from harness.config.instantiate import locate_target, signature_parameters
from harness.errors import InputError

# What other frameworks call `_target_`, and the keys under which they nest its arguments.
_TARGET_KEYS = ("target", "class_path", "_component_", "cls")
_ARGUMENT_KEYS = ("params", "init_args")

# Scheduler classes for which a shipped option does the same.
_EQUIVALENT_OPTIONS = {
    "LambdaWarmUpCosineScheduler": "ldm_cosine",
    "LambdaWarmUpCosineScheduler2": "ldm_cosine_cycles",
    "LambdaLinearScheduler": "ldm_linear_cycles",
    "ReduceLROnPlateau": "plateau",
}


def refuse_foreign(key: str, section: Mapping[str, Any]) -> None:
    """Refuse a config's section, such as `optimizer`, if it is in another framework's form.

    Either it names its class under another key than `_target_`, or it is a torch-style scheduler
    where a `Schedule` is needed.
    """
    target = section.get("_target_")
    if not target:
        _refuse_other_target_key(key, section)
    elif key == "scheduler" and not str(target).startswith("harness."):
        parameters = signature_parameters(locate_target(section, key))
        if "optimizer" in parameters:
            advice = _torch_scheduler_advice(section)
            raise InputError(key, f"{target} steps an optimizer by itself. {advice}")


def _refuse_other_target_key(key: str, section: Mapping[str, Any]) -> None:
    target_keys = [name for name in _TARGET_KEYS if isinstance(section.get(name), str)]
    if not target_keys:
        return
    target_key = target_keys[0]
    rewritten = _in_hydra_form(section, target_key)
    cause = f"has `{target_key}`, which Hydra calls `_target_`, with the arguments beside it"
    if key == "scheduler" and not rewritten["_target_"].startswith("harness."):
        raise InputError(key, f"{cause}. {_torch_scheduler_advice(rewritten)}")
    raise InputError(key, f"{cause}. Write:\n{_indented_yaml(rewritten)}")


def _in_hydra_form(section: Mapping[str, Any], target_key: str) -> dict[str, Any]:
    """Return the section with its class under `_target_`, and the arguments beside that."""
    rewritten = {"_target_": section[target_key]}
    for name, value in section.items():
        if name not in (target_key, "_target_", *_ARGUMENT_KEYS):
            rewritten[name] = value
    for name in _ARGUMENT_KEYS:
        if isinstance(section.get(name), Mapping):
            rewritten.update(section[name])
            break
    return rewritten


def _torch_scheduler_advice(section: Mapping[str, Any]) -> str:
    """Say how to use a torch-style scheduler: by a shipped option, or wrapped in `Torch`."""
    class_name = section["_target_"].rpartition(".")[2]
    if class_name in _EQUIVALENT_OPTIONS:
        return f"Use scheduler={_EQUIVALENT_OPTIONS[class_name]}, which does the same"
    wrapper: dict[str, Any] = {"_target_": "harness.schedules.Torch", "interval": "step"}
    factory = {"_target_": section["_target_"], "_partial_": True}
    for name, value in section.items():
        if name in ("interval", "offset"):
            wrapper[name] = value
        elif name not in ("optimizer", "_partial_"):
            factory[name] = value
    wrapper["factory"] = factory
    return (
        "Write this, with `interval: epoch` if it was stepped once an epoch, as Lightning does "
        f"by default:\n{_indented_yaml(wrapper)}"
    )


def _indented_yaml(section: Mapping[str, Any]) -> str:
    return indent(yaml.safe_dump(section, sort_keys=False, allow_unicode=True), "  ").rstrip()
