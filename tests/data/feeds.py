"""Helpers that take batches from a feed, as a run on one rank does."""

from itertools import islice
from pathlib import Path

import numpy as np
import torch

from harness.engine.feed import BatchSplit

CPU = torch.device("cpu")
PIXELS = np.random.default_rng(0).integers(1, 256, size=(12, 6, 5, 3), dtype=np.uint8)
"""Twelve images of noise. No value is 0, so padding can be told from a pixel."""


def train_batches(feed, count, start=0):
    """Return the batches of `count` updates, from update `start` on."""
    updates = islice(feed.train(start, None, BatchSplit()), count)
    return [update.micro_batches[0][0] for update in updates]


def first_train_batch(feed):
    """Return the batch of the first update."""
    return train_batches(feed, 1)[0]


def eval_batches(feed, split="val"):
    """Return all the batches of a split."""
    return [batch for batch, _ in feed.evaluate(split, BatchSplit())]


def only_eval_batch(feed):
    """Return the validation set, which must fit in one batch."""
    (batch,) = eval_batches(feed)
    return batch


def assert_same_batches(feed, expected):
    """Check that two feeds have the same splits, and give the same batches, bit for bit."""
    assert feed.sizes == expected.sizes
    assert feed.info.validated_on == expected.info.validated_on
    assert feed.info.num_classes == expected.info.num_classes
    torch.testing.assert_close(train_batches(feed, 3), train_batches(expected, 3), rtol=0, atol=0)
    for split in feed.sizes.keys() - {"train"}:
        batches = eval_batches(feed, split)
        torch.testing.assert_close(batches, eval_batches(expected, split), rtol=0, atol=0)


def as_if_begun_in(stored_format, folder):
    """Give a run's config the mark that it would have had from an older release."""
    if stored_format < 3:
        with Path(folder, "config.yaml").open("a") as config:
            config.write(f"defaults_of_format: {stored_format}\n")


def window_starts(batches):
    """Return the first token of each window, in data whose tokens count up by one.

    It also checks that the targets are the inputs, one token later.
    """
    starts = []
    for inputs, targets in batches:
        assert torch.equal(inputs + 1, targets)
        assert torch.equal(inputs[:, 1:], targets[:, :-1])
        starts += inputs[:, 0].tolist()
    return starts
