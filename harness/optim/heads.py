"""The output layers of models whose library says which they are."""

from __future__ import annotations

from torch import nn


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
