"""Residual networks for small images."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import cast

from torch import Tensor, nn

from harness.errors import InputError, check_int

_RESNET_STAGES = 3

_BOTTLENECK_STEM_CHANNELS = 64
_BOTTLENECK_EXPANSION = 4
_BOTTLENECK_POOL_SIZE = 4
_BOTTLENECK_STAGE_WIDTHS = {0: 64, 3: 128, 8: 256}
"""The inner width of each stage's blocks, by the index of its first block."""


def image_channels(input_shape: Sequence[int]) -> int:
    """Return the number of channels of an input, or refuse one that is not an image."""
    if len(input_shape) != 3:
        raise InputError("", f"needs images, and an input is {tuple(input_shape)}: try model=mlp")
    return input_shape[0]


def _conv_norm(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, relu: bool = True
) -> nn.Sequential:
    """Return a padded convolution, followed by batch norm and, if asked for, a ReLU."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    layers["conv"] = nn.Conv2d(
        in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False
    )
    layers["norm"] = nn.BatchNorm2d(out_channels)
    if relu:
        layers["relu"] = nn.ReLU(inplace=True)
    return nn.Sequential(layers)


class Residual(nn.Module):
    """A block that gives relu(body(x) + x), with a 1x1 projection of x if the shape changes."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int, body: nn.Sequential
    ) -> None:
        super().__init__()
        self.body = body
        self.shortcut: nn.Module
        if in_channels == out_channels and stride == 1:
            self.shortcut = nn.Identity()
        else:
            self.shortcut = _conv_norm(in_channels, out_channels, 1, stride, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the block. The sum and the ReLU work in place, which saves two activations."""
        output = cast(Tensor, self.body(x))
        output = output.add_(self.shortcut(x))
        return output.relu_()


class ResNet(nn.Sequential):
    """He et al.'s residual network for CIFAR, which has three stages of n blocks.

    `depth` counts its layers, and must be 6n+2. The first stage has `width` channels. Each later
    stage has twice as many, at half the resolution.

    >>> import torch
    >>> model = ResNet(input_shape=(3, 32, 32), num_classes=10, depth=20)
    >>> model(torch.zeros(2, 3, 32, 32)).shape
    torch.Size([2, 10])
    """

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, depth: int = 20, width: int = 16
    ) -> None:
        super().__init__()
        # The stem and the head are a layer each, and a block is two.
        block_layers = check_int("depth", depth, low=8, high=1202) - 2
        blocks_per_stage, remainder = divmod(block_layers, 2 * _RESNET_STAGES)
        if remainder:
            raise InputError("depth", f"must be 6n+2, such as 20, 32, 44, 56 or 110, not {depth}")
        width = check_int("width", width)

        # A Sequential runs its modules in the order in which they are set.
        self.stem = _conv_norm(image_channels(input_shape), width, 3)
        self.blocks = nn.Sequential()
        channels = width
        for stage in range(_RESNET_STAGES):
            out_channels = width * 2**stage
            for _ in range(blocks_per_stage):
                stride = 1 if out_channels == channels else 2
                self.blocks.append(_basic_block(channels, out_channels, stride))
                channels = out_channels
        self.pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(channels, num_classes)


class BottleneckNet(nn.Sequential):
    """Nazaret and Blei's fixed-depth network for images: a stem and `depth` - 1 bottleneck blocks.

    The first, the fourth and the ninth block each halve the resolution.

    >>> import torch
    >>> model = BottleneckNet(input_shape=(3, 32, 32), num_classes=10)
    >>> model(torch.zeros(2, 3, 32, 32)).shape
    torch.Size([2, 10])
    """

    def __init__(self, input_shape: Sequence[int], num_classes: int, depth: int = 5) -> None:
        super().__init__()
        channels = _BOTTLENECK_STEM_CHANNELS
        # A Sequential runs its modules in the order in which they are set.
        self.stem = _conv_norm(image_channels(input_shape), channels, 3)
        self.blocks = nn.Sequential()

        _, rows, columns = input_shape
        block_count = check_int("depth", depth, low=1, high=1000) - 1
        width = _BOTTLENECK_STAGE_WIDTHS[0]
        for index in range(block_count):
            stride = 1
            if index in _BOTTLENECK_STAGE_WIDTHS:
                width = _BOTTLENECK_STAGE_WIDTHS[index]
                stride = 2
            self.blocks.append(_bottleneck_block(channels, width, stride))
            channels = _BOTTLENECK_EXPANSION * width
            rows = math.ceil(rows / stride)
            columns = math.ceil(columns / stride)

        # The window is smaller than the paper's only for tiny images.
        window = min(_BOTTLENECK_POOL_SIZE, rows, columns)
        self.pool = nn.Sequential(nn.AvgPool2d(window), nn.Flatten())
        self.head = nn.Linear(channels * (rows // window) * (columns // window), num_classes)


def _basic_block(in_channels: int, out_channels: int, stride: int) -> Residual:
    body = nn.Sequential(
        _conv_norm(in_channels, out_channels, 3, stride),
        _conv_norm(out_channels, out_channels, 3, relu=False),
    )
    return Residual(in_channels, out_channels, stride, body)


def _bottleneck_block(in_channels: int, width: int, stride: int) -> Residual:
    out_channels = _BOTTLENECK_EXPANSION * width
    body = nn.Sequential(
        _conv_norm(in_channels, width, 1),
        _conv_norm(width, width, 3, stride),
        _conv_norm(width, out_channels, 1, relu=False),
    )
    return Residual(in_channels, out_channels, stride, body)
