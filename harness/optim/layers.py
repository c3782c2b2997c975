"""Tell a model's layers apart, from the input to the head."""

from __future__ import annotations

import re
from itertools import groupby
from typing import Any

from torch import Tensor, nn

_BLOCK_PREFIX = re.compile(r"(.*?\.)??\d+\.")
"""A parameter's name up to its first number, as `encoder.layer.3.` is."""


def depths(model: nn.Module) -> dict[Tensor, int]:
    """Return how many layers lie above each parameter's own: 0 for the head.

    A timm model names its own layers. In any other, each numbered block is one, and so is each
    stretch of parameters between blocks. Without blocks, each module that has parameters is one.
    """
    named = dict(model.named_parameters())
    layer_of = _timm_layers(model) if hasattr(model, "group_matcher") else _layers_by_name(model)
    top = max(layer_of.values())
    return {parameter: top - layer_of.get(name, top) for name, parameter in named.items()}


def heads(model: nn.Module) -> list[nn.Module]:
    """Return the output layers of a Hugging Face or timm model. Other models don't name theirs."""
    layers = []
    for module in model.modules():
        for getter_name in ("get_output_embeddings", "get_classifier"):
            getter = getattr(module, getter_name, None)
            if callable(getter):
                layers.append(getter())
        # A Hugging Face model with a task's head keeps that beside its `base_model`.
        if hasattr(type(module), "base_model_prefix") and module.base_model is not module:
            layers.extend(child for child in module.children() if isinstance(child, nn.Linear))
    return [layer for layer in layers if isinstance(layer, nn.Module)]


def head_parameters(model: nn.Module) -> set[Tensor]:
    """Return the parameters of a model's head.

    They are those that peft trains in full, or else those of `heads`, or else those of the last
    module that has any.
    """
    trained_by_peft = {p for name, p in model.named_parameters() if ".modules_to_save." in name}
    if trained_by_peft:
        return set(trained_by_peft)
    with_parameters = [m for m in model.modules() if list(m.parameters(recurse=False))]
    layers = heads(model) or with_parameters[-1:]
    return {parameter for layer in layers for parameter in layer.parameters()}


def _timm_layers(model: Any) -> dict[str, int]:
    from timm.models import group_parameters

    return dict(group_parameters(model, model.group_matcher(coarse=False), reverse=True))


def _layers_by_name(model: nn.Module) -> dict[str, int]:
    """Number the layers from the input on. Neighbours with the same prefix are one layer."""
    prefixes = {}
    for name, _ in model.named_parameters():
        block = _BLOCK_PREFIX.match(name)
        prefixes[name] = block[0] if block else ""
    if not any(prefixes.values()):
        prefixes = {name: name.rpartition(".")[0] for name in prefixes}

    layer_of = {}
    for number, (_, names) in enumerate(groupby(prefixes, key=prefixes.get)):
        layer_of.update(dict.fromkeys(names, number))
    return layer_of
