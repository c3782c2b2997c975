"""Go on training a LoRA adapter that peft, or an export, has written."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from harness.errors import InputError, describe_error, join_names
from harness.store.origins import ADAPTER_WEIGHTS

CONFIG_FILE = "adapter_config.json"

_PEFT_NAMES = {"alpha": "lora_alpha", "dropout": "lora_dropout"}
_MAX_CAUSE_LENGTH = 300


def read_adapter_config(source: str, settings: Mapping[str, Any], **hub_arguments: Any) -> Any:
    """Return an adapter's config, ready to train. Of `model.lora`, only its dropout may differ."""
    import peft

    config = peft.PeftConfig.from_pretrained(source, **hub_arguments)
    if not isinstance(config, peft.LoraConfig):
        raise InputError("name", f"{source} is an adapter of another kind than LoRA")
    config.inference_mode = False
    config.lora_dropout = settings.get("dropout", config.lora_dropout)
    for key, value in settings.items():
        stored = getattr(config, _PEFT_NAMES.get(key, key), None)
        if (set(value) if isinstance(stored, set) else value) != stored:
            raise InputError(f"lora.{key}", f"is {stored} in the adapter {source}. Leave it null")
    return config


def load_adapter_weights(model: nn.Module, source: str | Path, **hub_arguments: Any) -> None:
    """Give the adapter of `model` the weights in a folder, a repository or an adapter's file."""
    import peft

    if not isinstance(model, peft.PeftModel):
        cause = "is an adapter, which needs model=huggingface with its base as model.name"
        raise InputError(source, cause)
    folder = Path(source).parent if Path(source).name == ADAPTER_WEIGHTS else source
    try:
        weights = peft.load_peft_weights(str(folder), device="cpu", **hub_arguments)
        expected = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
        missing = [name for name in expected if name not in weights]
        outcome = peft.set_peft_model_state_dict(model, weights)
    except Exception as error:
        cause = describe_error(error)[:_MAX_CAUSE_LENGTH]
        raise InputError(source, f"does not fit the model ({cause})") from error
    if missing or outcome.unexpected_keys:
        names = join_names([*missing, *outcome.unexpected_keys], 2)
        raise InputError(source, f"does not fit the model: only one of the two has {names}")
