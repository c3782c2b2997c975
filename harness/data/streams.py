"""Train on an IterableDataset, through torchdata's StatefulDataLoader."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from harness.clock.batches import BatchSchedule
from harness.data.examples import moved
from harness.data.feeds import WorkerFeed, batches_of, unchanged
from harness.data.fingerprint import content_checksum
from harness.engine.feed import BatchSplit, Update
from harness.engine.randomness import reseed
from harness.errors import FullKeyError
from harness.system.signals import ignore_stopping_signals

warnings.filterwarnings("ignore", "'set_vital' is deprecated")  # torchdata's call, not the user's

_ANCHOR_EVERY, _CHECKED = 256, 4


@dataclass
class StreamFeed:
    """Every rank reads the whole stream and keeps its share, so any number of ranks agree."""

    stream: IterableDataset[Any]
    collate: Callable[[list[Any]], Any]
    held_out: WorkerFeed
    device: torch.device

    def __post_init__(self) -> None:
        self.info, self.evaluate = self.held_out.info, self.held_out.evaluate
        self.sizes = self.held_out.sizes
        self.fingerprints_without = self.held_out.fingerprints_without

    def train(
        self, step: int, position: Any, batch_split: BatchSplit, pace: BatchSchedule | None = None
    ) -> Generator[Update, None, None]:
        seed, pace = self.held_out.seed, pace or self.held_out.steady()
        for end in [*(leg.step for leg in pace.segments if leg.step > step), None]:
            loader = self._loader(pace.segment(step).batch_size, position)
            with closing(batches_of(loader)) as batches:
                for k, examples in islice(enumerate(batches, step), end and end - step):
                    reseed(seed, "collate", k)
                    cuts = batch_split.weighted_micro_batches(len(examples))
                    pieces = [(moved(self.collate(examples[c]), self.device), w) for c, w in cuts]
                    yield Update(pieces, loader.state_dict)
                step, position = end or 0, loader.state_dict()

    def _loader(self, batch_size: int, position: Any) -> Any:
        """It has one batch size. For the next, another goes on from its state, as on a resume."""
        loader = StatefulDataLoader(
            _Endless(self.stream, self.held_out.seed),
            batch_size=batch_size,
            collate_fn=unchanged,
            num_workers=self.held_out.workers,
            worker_init_fn=ignore_stopping_signals,
            generator=torch.Generator(),
        )
        if position is not None:
            loader.load_state_dict(position)
        return loader


@dataclass
class _Endless(IterableDataset[Any]):
    stream: IterableDataset[Any]
    seed: int

    def __iter__(self) -> _Cursor:
        worker = get_worker_info()
        return _Cursor(self.stream, (self.seed, worker.id if worker else 0))


class _Cursor:
    """Reads a stream, again from the top when it ends, seeding each example by its position.

    A stream's own state may leave something out, such as a shuffle buffer. So what is saved is an
    anchor: its state a little earlier, with checksums of the examples that followed. If a jump to
    the anchor does not give those, the stream is read from its top, as is one that has no state.
    """

    def __init__(self, stream: Any, seed: tuple[int, int]) -> None:
        self._original, self._seed = stream, seed
        self._stream = self._fresh()
        self._passes = self._read = 0
        self._examples: Iterator[Any] | None = None
        self._seeks: bool | None = None
        self._anchors: list[dict[str, Any]] = []
        self._first_after_loading: str | None = None
        """The state after the first example since a load; empty until there has been one."""

    def __iter__(self) -> _Cursor:
        return self

    def __next__(self) -> Any:
        if self._seeks is None:
            self._seeks = _keeps_state(self._stream) and self._state_is_enough()
        for _ in range(3):
            starting = not self._read
            for example in self._one():
                if not self._stuck_at_the_loaded_state(starting):
                    self._read += 1
                    self._note(example)
                    return example
            if starting:  # it did not go back to its top by itself
                self._stream, self._first_after_loading = self._fresh(), None
            else:
                self._passes += 1
            self._read, self._examples = 0, None
        raise FullKeyError("data.train", "the stream has no examples left, even from its start")

    def state_dict(self) -> dict[str, Any]:
        anchor = self._anchors[0] if self._anchors else {"stream": None}
        return {"passes": self._passes, "read": self._read, **copy.deepcopy(anchor)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._passes, self._read, self._examples = state["passes"], 0, None
        self._seeks = state["stream"] is not None if state["read"] else None
        if self._seeks and not self._jump(state):
            self._stream, self._first_after_loading = self._fresh(), None
            self._passes, self._read, self._examples = state["passes"], 0, None
            self._seeks, self._anchors = False, []
        while self._read < state["read"]:
            next(self)

    def _jump(self, state: dict[str, Any]) -> bool:
        """Format 1 stored the state at `read` itself, with nothing to check it by."""
        self._stream.load_state_dict(copy.deepcopy(state["stream"]))
        self._read, self._first_after_loading = state.get("at", state["read"]), ""
        self._anchors = [{"stream": state["stream"], "at": self._read, "checks": []}]
        checks = state.get("checks", [])
        return all(content_checksum([next(self)]) == check for check in checks)

    def _note(self, example: Any) -> None:
        if not self._seeks:
            return
        if self._read % _ANCHOR_EVERY == 1:
            anchor = {
                "stream": copy.deepcopy(self._stream.state_dict()),
                "at": self._read,
                "checks": [],
            }
            self._anchors = [*self._anchors[-1:], anchor] if self._read > 1 else [anchor]
        elif len(checks := self._anchors[-1]["checks"]) < _CHECKED:
            checks.append(content_checksum([example]))
            if len(checks) == _CHECKED:
                del self._anchors[:-1]

    def _fresh(self) -> Any:
        """A stream that tracks its position is copied, so that each reader starts from the top."""
        return copy.deepcopy(self._original) if _keeps_state(self._original) else self._original

    def _one(self) -> list[Any]:
        reseed(*self._seed, self._passes, self._read)
        if self._examples is None:
            self._examples = iter(self._stream)
        return list(islice(self._examples, 1))

    def _stuck_at_the_loaded_state(self, starting: bool) -> bool:
        """Hugging Face's streams begin every later pass at the state that was loaded."""
        if self._first_after_loading is None or (self._first_after_loading and not starting):
            return False
        now = repr(self._stream.state_dict())
        stuck = starting and now == self._first_after_loading
        self._first_after_loading = None if starting else now
        return stuck

    def _state_is_enough(self) -> bool:
        """A pass's first anchor may be saved before any example has followed it: try that jump."""
        straight, jumped = (_Cursor(self._original, self._seed) for _ in range(2))
        straight._seeks = True
        next(straight)
        jumped.load_state_dict(straight.state_dict())
        ahead = (content_checksum(islice(cursor, _CHECKED)) for cursor in (straight, jumped))
        return next(ahead) == next(ahead)


def _keeps_state(stream: object) -> bool:
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")
