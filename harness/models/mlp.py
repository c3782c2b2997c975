"""A multilayer perceptron."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import nn

from harness.errors import check_bool, check_float, check_int


class MLP(nn.Sequential):
    """A multilayer perceptron on the flattened input, with `depth` hidden layers of `width` units.

    Each hidden layer is linear, and is followed by batch norm if `batch_norm` is set, a ReLU, and
    any `dropout`. At `depth` 0 the model is linear.

    >>> import torch
    >>> model = MLP(input_shape=(1, 8, 8), num_classes=10)
    >>> model(torch.zeros(2, 1, 8, 8)).shape
    torch.Size([2, 10])
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_classes: int,
        width: int = 128,
        depth: int = 1,
        dropout: float = 0.0,
        batch_norm: bool = False,
    ) -> None:
        width = check_int("width", width)
        in_features = math.prod(input_shape)
        depth = check_int("depth", depth, low=0, high=1000)

        layers: list[nn.Module] = [nn.Flatten()]
        for _ in range(depth):
            layers.append(nn.Linear(in_features, width))
            if check_bool("batch_norm", batch_norm):
                layers.append(nn.BatchNorm1d(width))
            layers.append(nn.ReLU())
            if check_float("dropout", dropout, low=0, high=1) > 0:
                layers.append(nn.Dropout(dropout))
            in_features = width
        super().__init__(*layers)
        # A Sequential runs its modules in the order in which they are set, so this one runs last.
        self.head = nn.Linear(in_features, num_classes)
