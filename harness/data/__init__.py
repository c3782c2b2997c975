"""Data sources: the classes behind the `data` config group.

A source holds settings, and knows the size of its training set without importing torch, so that
a schedule can be previewed and bad input refused quickly. Its `load` method imports torch and
returns a feed, from which the engine takes batches. Start reading at `source.py` and `feeds.py`.
"""

from harness.data.datasets import Datasets
from harness.data.images.arrays import Arrays, Digits
from harness.data.images.downloads import Download
from harness.data.images.image_folder import ImageFolder
from harness.data.rows.table import Table
from harness.data.text.byte_text import Text
from harness.data.text.jsonl import Jsonl
from harness.data.text.text_table import TextTable
from harness.data.text.tokens import Tokens
from harness.data.user_loaders import Loaders

__all__ = [
    "Arrays",
    "Datasets",
    "Digits",
    "Download",
    "ImageFolder",
    "Jsonl",
    "Loaders",
    "Table",
    "Text",
    "TextTable",
    "Tokens",
]
