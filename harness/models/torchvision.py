"""torchvision's classifiers, by name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from torch import nn

from harness.errors import FullKeyError, one_of
from harness.models.resnet import image_channels


def from_torchvision(
    input_shape: Sequence[int], num_classes: int, name: str, **options: Any
) -> nn.Module:
    """An untrained model; `options` go to its builder."""
    from torchvision import models

    name = one_of("name", name, models.list_models(models))
    if (channels := image_channels(input_shape)) != 3:
        raise FullKeyError(
            "model.name",
            f"{name} takes 3 channels, and the images have {channels}. "
            "To repeat a grey channel, give three means: data.mean=[0.5,0.5,0.5]",
        )
    return cast(nn.Module, models.get_model(name, num_classes=num_classes, **options))
