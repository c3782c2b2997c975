"""Feeds of data that can be indexed, whose order is a function of the seed and the epoch.

`IndexedFeed` works out which rows each batch needs. Its subclasses get those rows: `MemoryFeed` in
the training process, and `WorkerFeed` through a `DataLoader`.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from harness.clock.batches import BatchSchedule, Segment
from harness.data.example_checksums import content_checksum
from harness.data.loaders import iterate_loader, no_collate, start_worker
from harness.data.order import Order, stored_order
from harness.data.workers import PersistentLoader, should_keep_workers
from harness.engine.feed import BatchSplit, Update
from harness.errors import FullKeyError, InputError
from harness.store.schema import DataInfo, ReadingStep

if TYPE_CHECKING:
    from harness.data.splits import Rows

log = logging.getLogger(__name__)

FingerprintsWithout = Mapping[ReadingStep, Callable[[], str | None]]
"""See `Feed.fingerprints_without`."""

_VALUES_PER_FETCH = 2**18
ORDER_STREAM = 0  # ends the seed of an epoch's order; the seeds of augmentations end in 1


class BatchRequest(NamedTuple):
    """The rows that this rank needs for one batch."""

    split: str
    epoch: int
    number: int
    """Of the batch, counted from the start of the epoch or the last change of batch size."""
    micro_batch_rows: list[Rows]
    weights: list[Any]
    """For each micro-batch: its share of the batch in training, and its size in evaluation."""


@runtime_checkable
class ReadsExamples(Protocol):
    """A feed that reads its examples anew for each batch."""

    def unrepeatable_split(self) -> str | None:
        """Return a split whose first examples differ between two readings, if there is one."""


@dataclass(kw_only=True)
class IndexedFeed:
    """The common part of the feeds of data with a known size: it divides rows into batches."""

    info: DataInfo
    sizes: Mapping[str, int]
    batch_size: int
    seed: int
    make_order: Callable[[list[int], int], Order] = stored_order
    """Takes a seed and the size of the training set, and gives the order of one epoch."""
    fingerprints_without: FingerprintsWithout = field(default_factory=dict)
    eval_batches: Mapping[str, list[Rows]] = field(default_factory=dict)
    """The rows of each batch, for any split that is not simply cut by `batch_size`."""

    def constant_batch_schedule(self) -> BatchSchedule:
        """Return the batch schedule in which every update has `batch_size` examples."""
        return BatchSchedule((Segment(0, self.batch_size, self.sizes.get("train")),))

    def _train_requests(
        self, step: int, batch_split: BatchSplit, batch_schedule: BatchSchedule
    ) -> Iterator[BatchRequest]:
        """Yield the request of every update from `step` on, without end."""
        # This is called for every update, with one of very few sizes.
        weighted_micro_batches = cache(batch_split.weighted_micro_batches)
        for epoch, batches in groupby(batch_schedule.batches(step), lambda batch: batch.epoch):
            order = self.make_order([self.seed, epoch, ORDER_STREAM], self.sizes["train"])
            for batch in batches:
                rows = order[batch.places]
                micro_batch_rows = []
                weights = []
                for micro_batch, weight in weighted_micro_batches(len(rows)):
                    micro_batch_rows.append(rows[micro_batch])
                    weights.append(weight)
                yield BatchRequest("train", epoch, batch.number, micro_batch_rows, weights)

    def _eval_requests(self, split: str, batch_split: BatchSplit) -> Iterator[BatchRequest]:
        """Yield the requests that go through `split` once, in its stored order."""
        for number, rows in enumerate(self._eval_rows(split)):
            micro_batch_rows = [rows[span] for span in batch_split.micro_batches(len(rows))]
            if micro_batch_rows:  # a small batch leaves some ranks with nothing
                sizes = [len(micro_batch) for micro_batch in micro_batch_rows]
                yield BatchRequest(split, 0, number, micro_batch_rows, sizes)

    def _eval_rows(self, split: str) -> Iterator[Rows]:
        if split in self.eval_batches:
            yield from self.eval_batches[split]
            return
        size = self.sizes[split]
        for start in range(0, size, self.batch_size):
            yield np.arange(start, min(start + self.batch_size, size))


@dataclass(kw_only=True)
class MemoryFeed(IndexedFeed):
    """A feed for data that is quick to get, such as tensors that are on the device already.

    Small batches are fetched many at a time, which spreads the fixed cost of each tensor operation.
    """

    fetch: Callable[[str, int, Rows], tuple[Tensor, Tensor]]
    """Takes (split, epoch, rows), and gives the inputs and the targets, on the device."""

    def train(
        self,
        step: int,
        position: Any,
        batch_split: BatchSplit,
        batch_schedule: BatchSchedule | None = None,
    ) -> Generator[Update, None, None]:
        """Yield the data of every update from `step` on, without end."""
        batch_schedule = batch_schedule or self.constant_batch_schedule()
        # Start from the first batch of the fetch that `step` is in, as an uninterrupted run does:
        # where a batch lies in memory can change how a BLAS rounds.
        skipped = batch_schedule.batch(step).number % self._batches_per_fetch()
        requests = self._train_requests(step - skipped, batch_split, batch_schedule)
        for micro_batches in islice(self._fetch_batches(requests), skipped, None):
            yield Update(micro_batches)

    def evaluate(
        self, split: str, batch_split: BatchSplit
    ) -> Generator[tuple[Any, int], None, None]:
        """Yield this rank's micro-batches of `split`, each with its size."""
        for micro_batches in self._fetch_batches(self._eval_requests(split, batch_split)):
            yield from micro_batches

    def _batches_per_fetch(self) -> int:
        values_per_example = int(np.prod(self.info.input_shape or 1))
        return max(1, _VALUES_PER_FETCH // (self.batch_size * values_per_example))

    def _fetch_batches(self, requests: Iterable[BatchRequest]) -> Iterator[list[tuple[Any, Any]]]:
        """Yield the (micro-batch, weight) pairs of each request."""
        for group in _group_requests(requests, self._batches_per_fetch()):
            micro_batch_rows = []
            for request in group:
                micro_batch_rows += request.micro_batch_rows
            all_rows = np.concatenate(micro_batch_rows)
            inputs, targets = self.fetch(group[0].split, group[0].epoch, all_rows)

            # With the unsafe split, a model may change its batch in place, and autograd does not
            # take that for a change to the other batches.
            sizes = [len(rows) for rows in micro_batch_rows]
            micro_batches = zip(
                inputs.unsafe_split_with_sizes(sizes),
                targets.unsafe_split_with_sizes(sizes),
                strict=True,
            )
            for request in group:
                yield [(next(micro_batches), weight) for weight in request.weights]


def _group_requests(requests: Iterable[BatchRequest], size: int) -> Iterator[list[BatchRequest]]:
    """Group consecutive requests, starting anew wherever a batch's number is a multiple of `size`.

    Numbers start from 0 in each epoch, so no group spans two epochs.
    """

    def group_start(indexed_request: tuple[int, BatchRequest]) -> int:
        index, request = indexed_request
        return index - request.number % size

    for _, group in groupby(enumerate(requests), group_start):
        yield [request for _, request in group]


@dataclass(kw_only=True)
class WorkerFeed(IndexedFeed):
    """A feed for data that is read as it is needed, by worker processes if there are any."""

    read: Callable[[str, int, Rows], Any]
    """Takes (split, epoch, rows), and gives a batch. It runs in a worker, so it must pickle."""
    finish: Callable[[str, int, Rows, Any], Any]
    """Takes the same and that batch, and does what is left to do in the training process, such as
    moving the batch to the device."""
    workers: int
    pin_memory: bool
    worker_init: Callable[[int], None] | None = None
    """The `worker_init_fn` of a user's loader."""
    _eval_loader: PersistentLoader | None = field(default=None, init=False)

    def train(
        self,
        step: int,
        position: Any,
        batch_split: BatchSplit,
        batch_schedule: BatchSchedule | None = None,
    ) -> Generator[Update, None, None]:
        """Yield the data of every update from `step` on, without end."""
        batch_schedule = batch_schedule or self.constant_batch_schedule()
        requests = self._train_requests(step, batch_split, batch_schedule)
        for micro_batches in self._load_batches(self._make_loader(requests)):
            yield Update(micro_batches)

    def evaluate(
        self, split: str, batch_split: BatchSplit
    ) -> Generator[tuple[Any, int], None, None]:
        """Yield this rank's micro-batches of `split`, each with its size."""
        if self._eval_loader is None and self.workers and should_keep_workers():
            self._start_eval_workers()
        requests = self._eval_requests(split, batch_split)
        with ExitStack() as cleanup:
            loader: Iterable[Any]
            if self._eval_loader and self._eval_loader.is_free:
                loader = cleanup.enter_context(self._eval_loader.serving(requests))
            else:
                loader = self._make_loader(requests)
            for micro_batches in self._load_batches(loader):
                yield from micro_batches

    def unrepeatable_split(self) -> str | None:
        """Return a split whose first examples differ between two readings, if there is one.

        This moves a dataset's private generator on, so it is not for a feed that is yet to train.
        """
        for split in self.sizes:
            rows = next(self._eval_rows(split))
            try:
                first = content_checksum([self.read(split, 0, rows)])
                second = content_checksum([self.read(split, 0, rows)])
            except Exception:  # whoever asks has another fault to report
                continue
            if first != second:
                return split
        return None

    def _start_eval_workers(self) -> None:
        """Start workers for all evaluations, and keep them if they give the same batch twice.

        They don't if the dataset has state, such as a random generator of its own. Only new workers
        then make an evaluation independent of those before it.
        """
        self._eval_loader = PersistentLoader(partial(self._make_loader, persistent=True))
        requests = []
        for split in self.sizes:
            if split != "train":
                rows = next(self._eval_rows(split))
                requests.append(BatchRequest(split, 0, 0, [rows, rows], [0, 0]))
        with self._eval_loader.serving(requests) as loader:
            replies = list(iterate_loader(loader))
        for reply in replies:
            if isinstance(reply, InputError):
                continue  # it is raised when that split is scored
            request, (first, second) = reply
            if not _are_known_to_be_equal(first, second):
                log.info(
                    "data: the %s set may give other examples each time that it is read, so every "
                    "evaluation starts new workers, which is slow on this system",
                    request.split,
                )
                self._eval_loader.close()
                return

    def _make_loader(
        self, requests: Iterable[BatchRequest], persistent: bool = False
    ) -> DataLoader[Any]:
        return DataLoader(
            _RequestDataset(self.read),
            batch_size=None,
            sampler=requests,
            collate_fn=no_collate,
            num_workers=self.workers,
            persistent_workers=persistent,
            pin_memory=self.pin_memory,
            worker_init_fn=partial(start_worker, self.worker_init),
            generator=torch.Generator(),  # or it would draw from the global one
        )

    def _load_batches(self, loader: Iterable[Any]) -> Iterator[list[tuple[Any, Any]]]:
        """Yield the (micro-batch, weight) pairs of each request that the loader answers."""
        with closing(iterate_loader(loader)) as replies:
            for reply in replies:
                if isinstance(reply, InputError):
                    raise FullKeyError(f"data.{reply.key}", reply.cause)
                request, micro_batches = reply
                finished = [
                    self.finish(request.split, request.epoch, rows, micro_batch)
                    for rows, micro_batch in zip(
                        request.micro_batch_rows, micro_batches, strict=True
                    )
                ]
                yield list(zip(finished, request.weights, strict=True))


def _are_known_to_be_equal(first: Any, second: Any) -> bool:
    try:
        return content_checksum([first]) == content_checksum([second])
    except Exception:  # a collate function may return anything, such as a nested tensor
        return False


@dataclass
class _RequestDataset(Dataset[Any]):
    """A dataset that is indexed by a request, and gives that request with its micro-batches."""

    read: Callable[[str, int, Rows], Any]

    def __getitem__(self, request: BatchRequest) -> Any:
        try:
            micro_batches = [
                self.read(request.split, request.epoch, rows) for rows in request.micro_batch_rows
            ]
        except InputError as error:
            # If it were raised in a worker, it would arrive wrapped in the worker's traceback.
            return error
        return request, micro_batches
