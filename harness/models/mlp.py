"""A multilayer perceptron."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import nn

from harness.errors import check_bool, check_float, check_int


class MLP(nn.Sequential):
    """`depth` hidden layers of `width` units, on the flattened input."""

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        width: int = 128,
        depth: int = 1,
        dropout: float = 0.0,
        batch_norm: bool = False,
    ) -> None:
        width, features = check_int("width", width), math.prod(input_shape)
        layers: list[nn.Module] = [nn.Flatten()]
        for _ in range(check_int("depth", depth, 0, 1000)):
            layers.append(nn.Linear(features, width))
            if check_bool("batch_norm", batch_norm):
                layers.append(nn.BatchNorm1d(width))
            layers.append(nn.ReLU())
            if check_float("dropout", dropout, 0, 1):
                layers.append(nn.Dropout(dropout))
            features = width
        super().__init__(*layers)
        self.head = nn.Linear(features, num_classes)
