"""What the engine needs from data, and how a batch is divided among ranks and micro-batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

from harness.clock.batches import BatchSchedule
from harness.store.schema import DataInfo, ReadingStep

MicroBatch = tuple[Any, float]
"""The data of one forward pass, and its share of the examples in the update's whole batch."""


@dataclass(frozen=True)
class BatchSplit:
    """Says which examples of a batch this rank takes, and in which micro-batches."""

    rank: int = 0
    ranks: int = 1
    micro_batch_size: int | None = None
    equal_passes: bool = False
    """Whether every rank must make the same number of forward passes."""

    def micro_batches(self, size: int) -> list[slice]:
        """Return this rank's micro-batches, as slices of a batch of `size` examples.

        The slices of all ranks cover each example once. Their lengths are as even as can be,
        since batch norm can't train on a last micro-batch of one example.
        """
        start = math.ceil(size * self.rank / self.ranks)
        stop = math.ceil(size * (self.rank + 1) / self.ranks)
        examples = stop - start
        passes = math.ceil(examples / (self.micro_batch_size or size))
        starts = [stop - examples * left // passes for left in range(passes, 0, -1)]
        return [slice(first, end) for first, end in pairwise([*starts, stop])]

    def weighted_micro_batches(self, size: int) -> list[tuple[slice, float]]:
        """Return `micro_batches`, each with its share of the batch.

        A rank that gets too few examples must still join the other ranks' passes. It is given
        fillers, whose share is 0.
        """
        weighted = [(rows, (rows.stop - rows.start) / size) for rows in self.micro_batches(size)]
        needed = 1
        if self.equal_passes:
            needed = len(replace(self, rank=0).micro_batches(size))  # rank 0 has the most
        filler = slice(0, min(2, self.micro_batch_size or 2))  # batch norm needs two examples
        while len(weighted) < needed:
            weighted.append((filler, 0.0))
        return weighted


class Update(NamedTuple):
    """The data that this rank trains on in one optimizer update."""

    micro_batches: list[MicroBatch]
    position: Callable[[], Any] | None = None
    """For a stream: returns the state from which to read on after this update."""


class Feed(Protocol):
    """Data that is loaded and gives batches.

    It keeps no position of its own, so reading from it never disturbs training.
    """

    @property
    def info(self) -> DataInfo:
        """What is known of the data: its shape, classes and checksums."""

    @property
    def sizes(self) -> Mapping[str, int]:
        """The examples in each split that there is: `train`, `val`, `test` and any `val_<name>`."""

    @property
    def fingerprints_without(self) -> Mapping[ReadingStep, Callable[[], str | None]]:
        """For each optional step in reading this data, a function that returns the fingerprint
        that the data would have without the step, or None if the step changes nothing."""

    def train(
        self,
        step: int,
        position: Any,
        batch_split: BatchSplit,
        batch_schedule: BatchSchedule | None = None,
        /,
    ) -> Generator[Update, None, None]:
        """Yield the data of every update from number `step` on, without end.

        `position` is where a stream had got to. Without `batch_schedule`, the batch size is fixed.
        """

    def evaluate(
        self, split: str, batch_split: BatchSplit, /
    ) -> Generator[tuple[Any, int], None, None]:
        """Yield this rank's batches of a split other than `train`, each with its size."""


def validation_sets(feed: Feed) -> list[str]:
    """Return the names of the splits that each evaluation scores."""
    return [split for split in feed.sizes if split.startswith("val")]


def scored_sets(feed: Feed) -> list[str]:
    """Return the names of the validation sets, and then that of any test set."""
    return validation_sets(feed) + [split for split in feed.sizes if split == "test"]
