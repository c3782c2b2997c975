"""Let a default in conf/ depend on the model, since a fine-tune wants other settings.

`${if_pretrained:A,B}` is A for a model of timm's or Hugging Face's, or for torchvision's with
published weights, and is otherwise B. `${if_huggingface:A,B}` is A for Hugging Face's alone. A run
stores the value, so nothing else knows of these.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, cast

from omegaconf import DictConfig, OmegaConf

from harness.config.hydra_versions import register_resolver
from harness.store.schema import Config

_SECTIONS = ("trainer", "scheduler", "optimizer")


def register_model_resolvers() -> None:
    """Tell OmegaConf of the two interpolations."""
    for name, applies in _CONDITIONS.items():
        register_resolver(name, partial(_choose, applies))


def optimizer_option_for(model: Any, option: Config) -> Config:
    """Return the content of an optimizer's file, with these interpolations filled in."""
    filled = dict(option)
    prefixes = tuple(f"${{{name}:" for name in _CONDITIONS)
    for key, value in option.items():
        if isinstance(value, str) and value.startswith(prefixes):
            config = OmegaConf.create({"model": _kind_of(model), "optimizer": {key: value}})
            filled[key] = config.optimizer[key]
    return filled


def _choose(
    applies: Callable[[Config], bool],
    value: Any,
    otherwise: Any,
    *,
    _parent_: DictConfig,
    _root_: DictConfig,
) -> Any:
    # An option that is placed inside another, as a schedule of the weight decay is, stays plain.
    is_section = any(_parent_ is _root_.get(section) for section in _SECTIONS)
    if is_section and applies(_kind_of(_root_.get("model"))):
        return value
    return otherwise


def _kind_of(model: Any) -> Config:
    """Return the two keys of a `model` section that say what kind of model it is."""
    if not isinstance(model, dict | DictConfig):
        return {}
    section = cast(Config, model)
    return {"_target_": section.get("_target_"), "pretrained": bool(section.get("pretrained"))}


def _is_huggingface(model: Config) -> bool:
    return model.get("_target_") == "harness.models.HuggingFace"


def _is_pretrained(model: Config) -> bool:
    if model.get("_target_") == "harness.models.from_torchvision":
        return bool(model["pretrained"])
    return model.get("_target_") == "harness.models.Timm" or _is_huggingface(model)


_CONDITIONS = {"if_pretrained": _is_pretrained, "if_huggingface": _is_huggingface}
