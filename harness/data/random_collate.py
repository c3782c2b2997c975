"""Notice a collate function that draws random numbers, as Mixup does, before it validates."""

from __future__ import annotations

import logging

import numpy as np

from harness.data.example_checksums import content_checksum
from harness.data.examples import ExampleReader
from harness.engine.randomness import preserve_generators, reseed

log = logging.getLogger(__name__)

_EXAMPLES = 8
_TRIES = 8
"""Such a function may leave some batches as they are."""


def warn_of_random_collate(reader: ExampleReader, split: str) -> None:
    """Warn if a few examples of `split` give another batch under another seed."""
    size = min(_EXAMPLES, reader.splits.sizes[split])
    rows = np.arange(size - size % 2).tolist()  # Mixup takes pairs
    checksums = set()
    with preserve_generators():
        for attempt in range(_TRIES):
            examples = [reader.read_example(split, 0, row) for row in rows]
            reseed("collate", attempt)
            try:
                checksums.add(content_checksum([reader.collate(examples)]))
            except Exception:  # it may need a batch of another size
                return
    if len(checksums) > 1:
        log.warning(
            "data.collate: is random, and validation batches go through it too. If it is an "
            "augmentation, such as Mixup, give them a plain one as data.val_collate"
        )
