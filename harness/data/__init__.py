"""Data sources. Each knows its size without torch, which only `load` imports."""

from harness.data.arrays import Arrays, Digits
from harness.data.datasets import Datasets
from harness.data.downloads import Download
from harness.data.image_folder import ImageFolder
from harness.data.jsonl import Jsonl
from harness.data.text import Text
from harness.data.tokens import Tokens

__all__ = ["Arrays", "Datasets", "Digits", "Download", "ImageFolder", "Jsonl", "Text", "Tokens"]
