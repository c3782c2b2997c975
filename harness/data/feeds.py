"""Batches of data that can be indexed. The order is a function of (seed, epoch)."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from harness.clock.batches import BatchSchedule, Segment
from harness.data.order import Order, stored_order
from harness.engine.feed import BatchSplit, Update
from harness.errors import FullKeyError, InputError
from harness.store.schema import DataInfo, ReadingStep
from harness.system.signals import ignore_stopping_signals

Rows = NDArray[np.int64]

_CHUNK_VALUES = 2**18


class Request(NamedTuple):
    """The rows that this rank needs for one batch: an array and a weight for each forward pass."""

    split: str
    epoch: int
    batch: int
    rows: list[Rows]
    weights: list[Any]


def on_device(array: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=device.type == "cuda")


def batches_of(loader: Iterable[Any]) -> Generator[Any, None, None]:
    """Its workers ignore SIGTERM and end when the iterator is freed: no traceback may hold it."""
    try:
        yield from loader
    except Exception as error:
        traceback.clear_frames(error.__traceback__)
        raise


def unchanged(value: Any) -> Any:
    return value


@dataclass(kw_only=True)
class _Indexed:
    info: DataInfo
    sizes: Mapping[str, int]
    batch_size: int
    seed: int
    shuffled: Callable[[list[int], int], Order] = stored_order
    fingerprints_without: Mapping[ReadingStep, Callable[[], str | None]] = field(
        default_factory=dict
    )

    def steady(self) -> BatchSchedule:
        return BatchSchedule((Segment(0, self.batch_size, self.sizes.get("train")),))

    def _train_requests(
        self, step: int, batch_split: BatchSplit, pace: BatchSchedule
    ) -> Iterator[Request]:
        weighted = cache(batch_split.weighted_micro_batches)
        for epoch, batches in groupby(pace.batches(step), lambda batch: batch.epoch):
            order = self.shuffled([self.seed, epoch, 0], self.sizes["train"])
            for _, places, number in batches:
                cuts = weighted(len(rows := order[places]))
                yield Request(
                    "train", epoch, number, [rows[c] for c, _ in cuts], [w for _, w in cuts]
                )

    def _eval_requests(self, split: str, batch_split: BatchSplit) -> Iterator[Request]:
        for batch, start in enumerate(range(0, self.sizes[split], self.batch_size)):
            rows = np.arange(start, min(start + self.batch_size, self.sizes[split]))
            if pieces := [rows[cut] for cut in batch_split.micro_batches(len(rows))]:
                yield Request(split, 0, batch, pieces, [len(piece) for piece in pieces])


@dataclass(kw_only=True)
class MemoryFeed(_Indexed):
    """For data that lives on the device. Small batches are prepared many at a time."""

    fetch: Callable[[str, int, Rows], tuple[Tensor, Tensor]]
    """(split, epoch, rows) to (inputs, targets)."""

    def train(
        self, step: int, position: Any, batch_split: BatchSplit, pace: BatchSchedule | None = None
    ) -> Generator[Update, None, None]:
        # Start from the chunk's first batch, as a straight run did: where a batch lies in memory
        # can change how a BLAS rounds.
        pace = pace or self.steady()
        skip = pace.batch(step).number % self._chunk
        for i, pieces in enumerate(
            self._fetched(self._train_requests(step - skip, batch_split, pace))
        ):
            if i >= skip:
                yield Update(pieces)

    def evaluate(
        self, split: str, batch_split: BatchSplit
    ) -> Generator[tuple[Any, int], None, None]:
        for pieces in self._fetched(self._eval_requests(split, batch_split)):
            yield from pieces

    @property
    def _chunk(self) -> int:
        return max(1, _CHUNK_VALUES // (self.batch_size * int(np.prod(self.info.input_shape or 1))))

    def _fetched(self, requests: Iterable[Request]) -> Iterator[list[tuple[Any, Any]]]:
        size = self._chunk
        for _, group in groupby(enumerate(requests), lambda own: own[0] - own[1].batch % size):
            chunk = [request for _, request in group]
            rows = [piece for request in chunk for piece in request.rows]
            inputs, targets = self.fetch(chunk[0].split, chunk[0].epoch, np.concatenate(rows))
            lengths = [len(piece) for piece in rows]
            # unsafe_split: a model may change its own batch in place, and no other is affected.
            batches = zip(
                inputs.unsafe_split_with_sizes(lengths),
                targets.unsafe_split_with_sizes(lengths),
                strict=True,
            )
            for request in chunk:
                yield [(next(batches), weight) for weight in request.weights]


@dataclass
class _Reader(Dataset[Any]):
    read: Callable[[str, int, Rows], Any]

    def __getitem__(self, request: Request) -> Any:
        try:
            return request, [self.read(request.split, request.epoch, rows) for rows in request.rows]
        except InputError as error:  # a worker's exception would arrive wrapped in its traceback
            return error


@dataclass(kw_only=True)
class WorkerFeed(_Indexed):
    """For data that is read as it is needed, by worker processes if there are any."""

    read: Callable[[str, int, Rows], Any]
    """(split, epoch, rows) to a batch. It runs in a worker, so it must pickle."""
    finish: Callable[[str, int, Rows, Any], Any]
    """What is left to do in the training process, such as moving the batch to the device."""
    workers: int
    pin_memory: bool

    def train(
        self, step: int, position: Any, batch_split: BatchSplit, pace: BatchSchedule | None = None
    ) -> Generator[Update, None, None]:
        for pieces in self._loaded(self._train_requests(step, batch_split, pace or self.steady())):
            yield Update(pieces)

    def evaluate(
        self, split: str, batch_split: BatchSplit
    ) -> Generator[tuple[Any, int], None, None]:
        for pieces in self._loaded(self._eval_requests(split, batch_split)):
            yield from pieces

    def _loaded(self, requests: Iterable[Request]) -> Iterator[list[tuple[Any, Any]]]:
        loader = DataLoader(
            _Reader(self.read),
            batch_size=None,
            sampler=requests,
            collate_fn=unchanged,
            num_workers=self.workers,
            pin_memory=self.pin_memory,
            worker_init_fn=ignore_stopping_signals,
            generator=torch.Generator(),  # or it would draw from the global one
        )
        with closing(batches_of(loader)) as items:
            for item in items:
                if isinstance(item, InputError):
                    raise FullKeyError(f"data.{item.key}", item.cause)
                (split, epoch, _, rows, weights), batches = item
                yield [
                    (self.finish(split, epoch, own, batch), weight)
                    for own, batch, weight in zip(rows, batches, weights, strict=True)
                ]
