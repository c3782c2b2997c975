"""Residual networks for small images."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import cast

from torch import Tensor, nn

from harness.errors import InputError, check_int


def _conv(
    inputs: int, outputs: int, size: int, stride: int = 1, relu: bool = True
) -> nn.Sequential:
    layers = OrderedDict[str, nn.Module](
        conv=nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False),
        norm=nn.BatchNorm2d(outputs),
    )
    if relu:
        layers["relu"] = nn.ReLU(inplace=True)
    return nn.Sequential(layers)


class Residual(nn.Module):
    """relu(body(x) + x), with a 1x1 projection on the shortcut where the shape changes."""

    def __init__(self, inputs: int, outputs: int, stride: int, *body: nn.Module) -> None:
        super().__init__()
        self.body = nn.Sequential(*body)
        same = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if same else _conv(inputs, outputs, 1, stride, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        return cast(Tensor, self.body(x).add_(self.shortcut(x)).relu_())


def image_channels(input_shape: Sequence[int]) -> int:
    if len(input_shape) != 3:
        raise InputError("", f"needs images, and an input is {tuple(input_shape)}: try model=mlp")
    return input_shape[0]


class ResNet(nn.Sequential):
    """He et al.'s CIFAR network: three stages of n blocks, so `depth` is 6n+2."""

    def __init__(
        self, input_shape: Sequence[int], num_classes: int, depth: int = 20, width: int = 16
    ) -> None:
        super().__init__()
        per_stage, rest = divmod(check_int("depth", depth, 8, 1202) - 2, 6)
        if rest:
            raise InputError("depth", f"must be 6n+2, such as 20, 32, 44, 56 or 110, not {depth}")
        channels = width = check_int("width", width)
        self.stem, self.blocks = _conv(image_channels(input_shape), width, 3), nn.Sequential()
        for i in range(3 * per_stage):
            outputs = width * 2 ** (i // per_stage)
            stride = outputs // channels
            body = _conv(channels, outputs, 3, stride), _conv(outputs, outputs, 3, relu=False)
            self.blocks.append(Residual(channels, outputs, stride, *body))
            channels = outputs
        self.pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.head = nn.Linear(channels, num_classes)


class BottleneckNet(nn.Sequential):
    """Nazaret and Blei's fixed-depth network: a stem, then `depth` - 1 bottleneck blocks."""

    def __init__(self, input_shape: Sequence[int], num_classes: int, depth: int = 5) -> None:
        super().__init__()
        self.stem, self.blocks = _conv(image_channels(input_shape), 64, 3), nn.Sequential()
        channels, (_, rows, columns) = 64, input_shape
        for i in range(check_int("depth", depth, 1, 1000) - 1):
            width, stride = 64 if i < 3 else 128 if i < 8 else 256, 2 if i in (0, 3, 8) else 1
            body = (
                _conv(channels, width, 1),
                _conv(width, width, 3, stride),
                _conv(width, 4 * width, 1, relu=False),
            )
            self.blocks.append(Residual(channels, 4 * width, stride, *body))
            channels, rows, columns = 4 * width, -(-rows // stride), -(-columns // stride)
        window = min(4, rows, columns)  # smaller than the paper's 4 only for tiny images
        self.pool = nn.Sequential(nn.AvgPool2d(window), nn.Flatten())
        self.head = nn.Linear(channels * (rows // window) * (columns // window), num_classes)
