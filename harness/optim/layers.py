"""A model's layers, from the input to the head."""

from __future__ import annotations

import re
from itertools import groupby
from typing import Any

from torch import Tensor, nn

_BLOCK = re.compile(r"(.*?\.)??\d+\.")


def depths(model: nn.Module) -> dict[Tensor, int]:
    """How many layers lie above each parameter's: 0 for the head.

    A timm model names its own layers. In any other, each numbered block is one, and so is each
    stretch of parameters between blocks. Without blocks, each module that has parameters is one.
    """
    named: dict[str, Any] = dict(model.named_parameters())
    if hasattr(model, "group_matcher"):
        from timm.models import group_parameters

        matcher = model.group_matcher(coarse=False)  # type: ignore[operator]
        layer = group_parameters(model, matcher, reverse=True)
    else:
        blocks = {name: found[0] if (found := _BLOCK.match(name)) else "" for name in named}
        keys = blocks if any(blocks.values()) else {n: n.rpartition(".")[0] for n in named}
        runs = groupby(named, keys.__getitem__)
        layer = {name: i for i, (_, names) in enumerate(runs) for name in names}
    top = max(layer.values())
    return {parameter: top - layer.get(name, top) for name, parameter in named.items()}


def heads(model: nn.Module) -> list[nn.Module]:
    """The output layers, of the libraries that say which they are."""
    found = []
    for module in model.modules():
        methods = (getattr(module, n, None) for n in ("get_output_embeddings", "get_classifier"))
        found += [method() for method in methods if callable(method)]
        if hasattr(type(module), "base_model_prefix") and module.base_model is not module:
            found += [child for child in module.children() if isinstance(child, nn.Linear)]
    return [layer for layer in found if isinstance(layer, nn.Module)]


def head_parameters(model: nn.Module) -> set[Tensor]:
    """Those of `heads` or else of the last module that has any, with whatever peft trains whole."""
    last = [module for module in model.modules() if [*module.parameters(recurse=False)]][-1:]
    whole = {p for name, p in model.named_parameters() if ".modules_to_save." in name}
    return {*(whole or (p for layer in heads(model) or last for p in layer.parameters()))}
