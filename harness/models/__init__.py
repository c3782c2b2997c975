"""The models that come with the harness, as configs name them.

The data supplies `input_shape` and `num_classes` to those that take them.
"""

from harness.models.huggingface import HuggingFace
from harness.models.mlp import MLP
from harness.models.resnet import BottleneckNet, ResNet
from harness.models.timm import Timm
from harness.models.torchvision import from_torchvision
from harness.models.transformer import GPT, Transformer

__all__ = [
    "GPT",
    "MLP",
    "BottleneckNet",
    "HuggingFace",
    "ResNet",
    "Timm",
    "Transformer",
    "from_torchvision",
]
