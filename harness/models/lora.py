"""Check the section `model.lora`, and wrap a Hugging Face model in peft's LoRA adapter."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from harness.errors import (
    InputError,
    check_float,
    check_int,
    describe_error,
    prefix_keys,
    require_extra,
)

_MAX_CAUSE_LENGTH = 400


def check_lora_settings(section: Any) -> dict[str, Any]:
    """Return the settings of `model.lora` that are not null. There are none if LoRA is off."""
    if section is None:
        return {}
    if not isinstance(section, Mapping):
        raise InputError("lora", "is a section. To use LoRA, give its rank: model.lora.r=8")
    settings = {key: value for key, value in section.items() if value is not None}
    if settings:
        require_extra("model.lora", "peft", "huggingface")
        if "r" not in settings:
            first_key = next(iter(settings))
            raise InputError(f"lora.{first_key}", "has no effect without model.lora.r")
    return settings


def add_lora(
    model: nn.Module,
    settings: Mapping[str, Any],
    task_type: str | None,
    untrained_weights: Iterable[str],
) -> Any:
    """Return the model frozen, and wrapped in an adapter that trains.

    `settings` has `r`, and may have `alpha`, `dropout` and any argument of peft's `LoraConfig`.
    `untrained_weights` names the model's weights that the published ones lack.
    """
    import peft

    peft_options = dict(settings)
    with prefix_keys("lora"):
        rank = check_int("r", peft_options.pop("r"))
        alpha = check_float("alpha", peft_options.pop("alpha", rank), strict=True)
        dropout = check_float("dropout", peft_options.pop("dropout", 0), low=0, high=1)
    # Layers that the published weights lack must be trained, and exported with the adapter.
    untrained_layers = sorted({name.rpartition(".")[0] for name in untrained_weights})
    peft_options.setdefault("modules_to_save", untrained_layers or None)
    peft_options.setdefault("task_type", task_type)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it by itself
        try:
            config = peft.LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, **peft_options)
            return peft.get_peft_model(model, config)
        except (TypeError, ValueError) as error:
            raise InputError("lora", describe_error(error)[:_MAX_CAUSE_LENGTH]) from error
