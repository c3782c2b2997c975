"""Small batches of the run's data, on which the model is tried before training."""

from __future__ import annotations

import copy
from collections.abc import Generator
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from harness.engine.feed import BatchSplit, Feed, scored_sets
from harness.engine.losses import named_losses
from harness.engine.precision import autocast
from harness.engine.train_state import TrainState
from harness.engine.trainer import Trainer

_USUAL_SIZE = 8
_SMALLEST_TO_COMPARE = 4
"""The probes that compare a batch's examples need this many, to find some that differ."""
_SIZE_WITHOUT_GRADIENTS = 2
"""With no gradients kept, a pass can take this many times as many examples in the same memory."""
_BATCHES_FOR_PROBES = 16


class Sample(NamedTuple):
    """A batch, and the number of its examples."""

    batch: Any
    size: int


class Samples:
    """Reads a few examples at a time. They are the same on all ranks."""

    def __init__(self, feed: Feed, trainer: Trainer, batch_size: int) -> None:
        self._feed = feed
        self._trainer = trainer
        self._batch_size = batch_size
        self._from_stream: list[Sample] = []
        micro_batch_size = trainer.micro_batch_size or _USUAL_SIZE
        self._pass_size = min(micro_batch_size, batch_size)
        self._size_to_compare = min(_USUAL_SIZE, max(_SMALLEST_TO_COMPARE, micro_batch_size))
        self._size = min(self._size_to_compare, _SIZE_WITHOUT_GRADIENTS * self._pass_size)
        # `loss` may keep gradients, so its batch is no larger than a micro-batch.
        self._batch_for_loss = self._first_validation_batch(self._pass_size).batch

    def validation(self) -> Sample:
        """Return the first few validation examples or, if nothing is scored, training examples."""
        return self._first_validation_batch(self._size)

    def training(self) -> list[Sample]:
        """Return the first update's examples, a few at a time. A stream, which may not rewind,
        gives none."""
        if "train" not in self._feed.sizes:
            return []
        return self._first_update(self._size)

    def first(self, with_gradients: bool = False) -> Sample:
        """Return the first few training examples or, for a stream, validation examples.

        For a pass `with_gradients` they are no more than a micro-batch has.
        """
        size = min(self._size, self._pass_size) if with_gradients else self._size
        if "train" not in self._feed.sizes:
            return self._first_validation_batch(size)
        return self._first_update(size)[0]

    def batches(self) -> Generator[Sample, None, None]:
        """Yield some training batches and then some validation batches, as they are asked for."""
        if "train" in self._feed.sizes:
            yield from self._first_update(self._size_to_compare)[:_BATCHES_FOR_PROBES]
        with closing(self._scored_batches(self._size_to_compare)) as batches:
            yield from islice(batches, _BATCHES_FOR_PROBES)

    def loss(self, state: TrainState) -> Tensor:
        """Return the task's loss on a few examples.

        A loss that fails on validation examples, as a detector's does, is tried again on training
        examples in train mode. The caller puts the modes back.
        """
        with autocast(self._trainer, state.device):
            try:
                return named_losses(state.task.loss(state.model, self._batch_for_loss))["loss"]
            except Exception:
                training = self.training()
                if not training:
                    raise
            state.model.train()
            return named_losses(state.task.loss(state.model, training[0].batch))["loss"]

    def _first_validation_batch(self, size: int) -> Sample:
        with closing(self._scored_batches(size)) as batches:
            return next(batches)

    def _scored_batches(self, micro_batch_size: int) -> Generator[Sample, None, None]:
        splits = scored_sets(self._feed)
        if not splits:
            yield from self._stand_ins(micro_batch_size)
            return
        batch_split = BatchSplit(micro_batch_size=micro_batch_size)
        with closing(self._feed.evaluate(splits[0], batch_split)) as batches:
            for batch, size in batches:
                yield Sample(batch, size)

    def _stand_ins(self, micro_batch_size: int) -> list[Sample]:
        """Return training examples in the place of validation examples. A stream's are read once,
        since it may be slow to start."""
        if "train" in self._feed.sizes:
            return self._first_update(micro_batch_size)
        if not self._from_stream:
            self._from_stream = self._first_update(min(micro_batch_size, self._size_to_compare))
        return copy.deepcopy(self._from_stream)

    def _first_update(self, micro_batch_size: int) -> list[Sample]:
        size = min(self._feed.sizes.get("train", self._batch_size), self._batch_size)
        batch_split = BatchSplit(micro_batch_size=micro_batch_size)
        with closing(self._feed.train(0, None, batch_split)) as updates:
            micro_batches = next(updates).micro_batches
        return [Sample(batch, round(share * size)) for batch, share in micro_batches]
