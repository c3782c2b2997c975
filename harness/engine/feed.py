"""What the engine needs from data and from a task."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from harness.clock.batches import BatchSchedule
from harness.store.schema import DataInfo, ReadingStep

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class BatchSplit:
    """This rank's part of every batch."""

    rank: int = 0
    ranks: int = 1
    micro_batch_size: int | None = None
    in_step: bool = False
    """Whether every rank must make as many forward passes as any other."""

    def micro_batches(self, size: int) -> list[slice]:
        """One slice a forward pass. Over all ranks they cover `size` examples once."""
        start, stop = (-(-size * rank // self.ranks) for rank in (self.rank, self.rank + 1))
        # Even pieces, since batch norm can't train on a last piece of one example.
        passes = -(-(stop - start) // (self.micro_batch_size or size))
        edges = [stop - (stop - start) * i // passes for i in range(passes, 0, -1)]
        return [slice(a, b) for a, b in pairwise([*edges, stop])]

    def weighted_micro_batches(self, size: int) -> list[tuple[slice, float]]:
        """`cuts`, each with its share of the batch.

        A rank that has too few passes must still join the others', with examples at weight 0.
        """
        filler = slice(0, min(2, self.micro_batch_size or 2))
        own = [(c, (c.stop - c.start) / size) for c in self.micro_batches(size)]
        passes = (
            len(replace(self, rank=0).micro_batches(size)) if self.in_step else 1
        )  # rank 0 has most
        return own + [(filler, 0.0)] * (passes - len(own))


class Update(NamedTuple):
    """The data of one optimizer update."""

    micro_batches: list[tuple[Any, float]]
    """(batch, share of the global batch), one for each forward pass."""
    position: Callable[[], Any] | None = None
    """For a stream: the state from which to carry on after this update."""


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Sharded(Protocol):
    """A model whose weights are divided among the ranks, and gathered for each pass."""

    def gathered(self) -> Iterable[Tensor]:
        """The whole parameters, which get their gradients before the ranks' are summed."""

    def keeping_step(self) -> AbstractContextManager[None]:
        """Inside it, the ranks may make different numbers of forward passes."""


class Feed(Protocol):
    """Loaded data. It keeps no position, so reading from it never disturbs training."""

    info: DataInfo
    sizes: Mapping[str, int]
    """The examples in each split: `val`, maybe `train` and `test`, and any `val_<name>`."""
    fingerprints_without: Mapping[ReadingStep, Callable[[], str | None]]
    """For each optional step in reading this data, a function that gives the fingerprint that the
    data would have without the step. It gives None if the step changes nothing."""

    def train(
        self, step: int, position: Any, batch_split: BatchSplit, pace: BatchSchedule | None = None
    ) -> Generator[Update, None, None]:
        """Every update from `step` on, without end. Without `pace`, the batch size is fixed."""

    def evaluate(
        self, split: str, batch_split: BatchSplit
    ) -> Generator[tuple[Any, int], None, None]:
        """This rank's (batch, size) pairs of a split other than `train`."""


def validation_sets(feed: Feed) -> list[str]:
    return [split for split in feed.sizes if split.startswith("val")]
