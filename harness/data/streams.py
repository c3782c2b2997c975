"""Train on an IterableDataset, through torchdata's StatefulDataLoader."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from harness.data.examples import moved
from harness.data.feeds import WorkerFeed, batches_of, unchanged
from harness.engine.protocols import Portion, Update
from harness.engine.randomness import reseed
from harness.errors import FullKeyError
from harness.system.signals import ignore_stopping_signals

warnings.filterwarnings("ignore", "'set_vital' is deprecated")  # torchdata's call, not the user's


@dataclass
class StreamFeed:
    """Every rank reads the whole stream and keeps its share, so any number of ranks agree."""

    stream: IterableDataset[Any]
    collate: Callable[[list[Any]], Any]
    held_out: WorkerFeed
    device: torch.device

    def __post_init__(self) -> None:
        self.info, self.evaluate = self.held_out.info, self.held_out.evaluate

    def train(self, step: int, position: Any, portion: Portion) -> Generator[Update, None, None]:
        seed = self.held_out.seed
        loader = StatefulDataLoader(
            _Endless(self.stream, seed),
            batch_size=self.held_out.batch_size,
            collate_fn=unchanged,
            num_workers=self.held_out.workers,
            worker_init_fn=ignore_stopping_signals,
            generator=torch.Generator(),
        )
        if position is not None:
            loader.load_state_dict(position)
        with closing(batches_of(loader)) as batches:
            for k, examples in enumerate(batches, step):
                reseed(seed, "collate", k)
                cuts = portion.weighted(len(examples))
                pieces = [(moved(self.collate(examples[cut]), self.device), w) for cut, w in cuts]
                yield Update(pieces, loader.state_dict)


@dataclass
class _Endless(IterableDataset[Any]):
    stream: IterableDataset[Any]
    seed: int

    def __iter__(self) -> _Cursor:
        worker = get_worker_info()
        # A stream that tracks its position is copied, so that each reader starts from the top.
        stream = copy.deepcopy(self.stream) if _keeps_state(self.stream) else self.stream
        return _Cursor(stream, (self.seed, worker.id if worker else 0))


class _Cursor:
    """Reads a stream, again from the top when it ends, seeding each example by its position.

    A stream with `state_dict` and `load_state_dict` jumps to a saved position. Any other is read
    up to it.
    """

    def __init__(self, stream: Any, seed: tuple[int, int]) -> None:
        self._stream, self._seed = stream, seed
        self._passes = self._read = 0
        self._examples: Iterator[Any] | None = None

    def __iter__(self) -> _Cursor:
        return self

    def __next__(self) -> Any:
        for _ in range(2):
            reseed(*self._seed, self._passes, self._read)
            if self._examples is None:
                self._examples = iter(self._stream)
            for example in self._examples:
                self._read += 1
                return example
            self._passes, self._read, self._examples = self._passes + 1, 0, None
        raise FullKeyError("data.train", "the stream has no examples left, even from its start")

    def state_dict(self) -> dict[str, Any]:
        own = self._stream.state_dict() if _keeps_state(self._stream) else None
        return {"passes": self._passes, "read": self._read, "stream": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._passes, self._read, self._examples = state["passes"], 0, None
        if _keeps_state(self._stream):
            self._stream.load_state_dict(state["stream"])
            self._read = state["read"]
        while self._read < state["read"]:
            next(self)


def _keeps_state(stream: object) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
