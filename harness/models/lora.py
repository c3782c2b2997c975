"""Check the section `model.lora`, and wrap a Hugging Face model in peft's LoRA adapter."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import (
    InputError,
    check_float,
    check_int,
    describe_error,
    prefix_keys,
    require_extra,
)
from harness.system.nested import map_nested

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
    model: Any,
    settings: Mapping[str, Any],
    task_type: str | None,
    untrained_weights: Iterable[str],
    new_tokens: range,
) -> Any:
    """Return the model frozen, and wrapped in an adapter that trains.

    `settings` has `r`, and may have `alpha`, `dropout` and any argument of peft's `LoraConfig`.
    `untrained_weights` names the model's weights that the published ones lack, and
    `new_tokens` are the ids whose embeddings they lack. Both are trained whole.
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
    if "target_parameters" not in peft_options:
        # peft's own choice is stated too, since it loses that for a mixture of experts.
        choices = peft.LoraModel.target_module_mapping
        peft_options.setdefault(
            "target_modules", choices.get(model.config.model_type, "all-linear")
        )
    if new_tokens:
        peft_options.setdefault("trainable_token_indices", _token_layers(model, new_tokens))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it by itself
        try:
            config = peft.LoraConfig(r=rank, lora_alpha=alpha, lora_dropout=dropout, **peft_options)
            return peft.get_peft_model(model, config)
        except (TypeError, ValueError) as error:
            raise InputError("lora", describe_error(error)[:_MAX_CAUSE_LENGTH]) from error


def add_stored_adapter(model: nn.Module, config: Any) -> Any:
    """Return the model frozen, and wrapped in an adapter with a stored config and new weights."""
    import peft

    with warnings.catch_warnings(action="ignore"):  # of the base's name, which is checked apart
        try:
            return peft.get_peft_model(model, copy.deepcopy(config))
        except (TypeError, ValueError) as error:
            cause = describe_error(error)[:_MAX_CAUSE_LENGTH]
            raise InputError("name", f"is not the base of the adapter ({cause})") from error


def _token_layers(model: Any, tokens: range) -> dict[str, list[int]]:
    """Return the tokens for each layer that has a row for them. peft follows a tied weight."""
    embeddings = model.get_input_embeddings()
    output_layer = model.get_output_embeddings()
    layers = [embeddings]
    if output_layer is not None and output_layer.weight is not embeddings.weight:
        layers.append(output_layer)
    return {name: list(tokens) for name, module in model.named_modules() if module in layers}


def keep_trained_layers_in_float32(model: nn.Module) -> None:
    """Convert the layers that are trained whole beside an adapter, such as a new head, to float32.

    peft does that for the adapter itself, and leaves these in the type of the frozen weights.
    """
    from peft.utils import ModulesToSaveWrapper

    for module in model.modules():
        if not isinstance(module, ModulesToSaveWrapper):
            continue
        if any(parameter.element_size() < 4 for parameter in module.parameters()):
            module.modules_to_save.float()
            module.register_forward_pre_hook(_inputs_to_float32, with_kwargs=True)
            module.register_forward_hook(_outputs_to_frozen_dtype)


def _inputs_to_float32(wrapper: nn.Module, args: Any, kwargs: Any) -> Any:
    return _cast((args, kwargs), torch.float32)


def _outputs_to_frozen_dtype(wrapper: Any, args: Any, output: Any) -> Any:
    """The wrapper keeps the layer that it replaced, which has the type that later layers expect."""
    return _cast(output, next(wrapper.original_module.parameters()).dtype)


def _cast(values: Any, dtype: torch.dtype) -> Any:
    def is_real(value: object) -> bool:
        return isinstance(value, Tensor) and value.is_floating_point()

    return map_nested(values, lambda tensor: tensor.to(dtype), is_real)
