"""The feed that trains on an `IterableDataset`, through torchdata's `StatefulDataLoader`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from harness.clock.batches import BatchSchedule
from harness.data.feeds import WorkerFeed
from harness.data.loaders import iterate_loader, no_collate, start_worker
from harness.data.stream_cursor import StreamCursor
from harness.data.transfer import batch_to_device
from harness.engine.feed import BatchSplit, Update
from harness.engine.randomness import reseed

warnings.filterwarnings("ignore", "'set_vital' is deprecated")  # torchdata's call, not the user's


class StreamFeed:
    """A feed that trains on a stream, and evaluates on the map-style datasets of `eval_feed`.

    Every rank reads the whole stream and keeps its share of each batch, so that any number of
    ranks train on the same batches. The seed, the batch size and the workers are `eval_feed`'s.
    """

    def __init__(
        self,
        stream: IterableDataset[Any],
        collate: Callable[[list[Any]], Any],
        eval_feed: WorkerFeed,
        device: torch.device,
        sets_epoch: bool = True,
    ) -> None:
        self._sets_epoch = sets_epoch
        self._stream = stream
        self._collate = collate
        self._eval_feed = eval_feed
        self._device = device
        self.info = eval_feed.info
        self.sizes = eval_feed.sizes
        self.fingerprints_without = eval_feed.fingerprints_without

    def train(
        self,
        step: int,
        position: Any,
        batch_split: BatchSplit,
        batch_schedule: BatchSchedule | None = None,
    ) -> Generator[Update, None, None]:
        """Yield the data of every update from `step` on, without end.

        `position` is the one that came with the update before `step`, or None at the start.
        """
        batch_schedule = batch_schedule or self._eval_feed.constant_batch_schedule()
        later_starts = [segment.step for segment in batch_schedule.segments if segment.step > step]
        # A loader has one batch size. So each segment of the schedule gets a new loader, which goes
        # on from the last one's state, as it would after a resume. The last segment has no end.
        for end in [*later_starts, None]:
            loader = self._make_loader(batch_schedule.segment(step).batch_size, position)
            updates_left = None if end is None else end - step
            with closing(iterate_loader(loader)) as batches:
                for examples in islice(batches, updates_left):
                    micro_batches = self._collate_micro_batches(examples, step, batch_split)
                    yield Update(micro_batches, loader.state_dict)
                    step += 1
                position = loader.state_dict()

    def evaluate(
        self, split: str, batch_split: BatchSplit
    ) -> Generator[tuple[Any, int], None, None]:
        """Yield this rank's micro-batches of `split`, each with its size."""
        return self._eval_feed.evaluate(split, batch_split)

    def unrepeatable_split(self) -> str | None:
        """Return a scored split whose first examples differ between two readings, if any does."""
        return self._eval_feed.unrepeatable_split()

    def _make_loader(self, batch_size: int, position: Any) -> Any:
        """Return a loader of lists of `batch_size` examples, which starts from `position`."""
        loader = StatefulDataLoader(
            _EndlessStream(self._stream, self._eval_feed.seed, self._sets_epoch),
            batch_size=batch_size,
            collate_fn=no_collate,
            num_workers=self._eval_feed.workers,
            worker_init_fn=partial(start_worker, self._eval_feed.worker_init),
            generator=torch.Generator(),  # or it would draw from the global one
        )
        if position is not None:
            loader.load_state_dict(position)
        return loader

    def _collate_micro_batches(
        self, examples: list[Any], step: int, batch_split: BatchSplit
    ) -> list[tuple[Any, float]]:
        """Return this rank's (micro-batch, weight) pairs of one batch, on the device."""
        reseed(self._eval_feed.seed, "collate", step)
        micro_batches = []
        for span, weight in batch_split.weighted_micro_batches(len(examples)):
            micro_batch = self._collate(examples[span])
            micro_batches.append((batch_to_device(micro_batch, self._device), weight))
        return micro_batches


@dataclass
class _EndlessStream(IterableDataset[Any]):
    """The user's stream, repeated for ever. Each worker reads it with a cursor of its own."""

    stream: IterableDataset[Any]
    seed: int
    sets_epoch: bool

    def __iter__(self) -> StreamCursor:
        worker = get_worker_info()
        return StreamCursor(self.stream, self.seed, worker.id if worker else 0, self.sets_epoch)
