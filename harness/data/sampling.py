"""List the rows that a user's sampler or batch sampler gives in each epoch.

The epochs are drawn in order from a copy of the sampler, with the global generators seeded by the
epoch. So a sampler that keeps a generator or a counter of its own gives the epochs that it would in
a plain loop, and gives them again after a resume. No example is loaded for it.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch.utils import data as torch_data

from harness.data.feeds import ORDER_STREAM
from harness.data.order import stored_order
from harness.engine.randomness import preserve_generators, reseed
from harness.errors import FullKeyError, describe_error

if TYPE_CHECKING:
    from harness.data.splits import Rows

_STEADY_SAMPLERS = (
    torch_data.RandomSampler,
    torch_data.SequentialSampler,
    torch_data.SubsetRandomSampler,
    torch_data.WeightedRandomSampler,
    torch_data.DistributedSampler,
)
"""Each gives epochs of one length, and has no state but for a generator, if it was given one."""

# A sampler that gives more than both of these in one epoch is taken to have no end.
_MOST_ITEMS = 10**6
_MOST_ITEMS_PER_EXAMPLE = 20


class Pass(NamedTuple):
    """One epoch of a sampler."""

    rows: Rows
    edges: Rows | None = None
    """For a batch sampler: where in `rows` each batch begins, and where the last one ends."""

    def batches(self, batch_size: int, start: int = 0) -> Iterator[Rows]:
        """Yield the batches from the example at `start` on, or from a batch sampler's `start`th."""
        edges: Iterable[int] = [*range(start, len(self.rows), batch_size), len(self.rows)]
        if self.edges is not None:
            edges = self.edges[start:].tolist()
        for first, end in pairwise(edges):
            yield self.rows[first:end]


class Sampling:
    """The epochs of one sampler under one seed. It serves the clock as its `SampledEpochs`."""

    def __init__(
        self,
        key: str,
        dataset: Any,
        sampler: Any,
        *,
        size: int,
        batch_size: int | None,
        drop_last: bool,
        seed: int,
    ) -> None:
        """
        Args:
            key: The setting that refusals name.
            sampler: None shuffles the rows, as a run without a sampler does.
            size: The number of rows that there are to choose from.
            batch_size: None if `sampler` gives whole batches.
        """
        _refuse_dividing_among_ranks(key, sampler)
        self.counts_batches = batch_size is None
        self.may_vary = sampler is not None and type(sampler) not in _STEADY_SAMPLERS
        self._has_state = self.may_vary or getattr(sampler, "generator", None) is not None
        self._key = key
        self._dataset = dataset
        self._sampler = sampler
        self._size = size
        self._batch_size = batch_size
        self._drop_last = drop_last
        self._seed = seed
        self._lengths: dict[int, int] = {}
        self._counting: Iterator[Pass] | None = None
        self._first_pass: Pass | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_counting": None, "_lengths": {}}  # a generator can't be pickled

    def first_pass(self) -> Pass:
        """Return the first epoch."""
        if self._first_pass is None:
            self._first_pass = next(self._passes_from(0))
        return self._first_pass

    def first_batch_size(self) -> int:
        """Return the examples in the first batch."""
        return len(next(self.first_pass().batches(self._batch_size or 1)))

    def length(self, epoch: int) -> int:
        """Return the examples in an epoch or, for a batch sampler, the batches."""
        if not self.may_vary:
            return _length_of(self.first_pass())
        self._counting = self._counting or self._passes_from(0)
        while epoch not in self._lengths:
            self._lengths[len(self._lengths)] = _length_of(next(self._counting))
        return self._lengths[epoch]

    def passes(self, first_epoch: int) -> Iterator[tuple[int, Pass]]:
        """Yield each epoch's number and rows, from `first_epoch` on and without end."""
        for epoch, sampled in enumerate(self._passes_from(first_epoch), first_epoch):
            length = _length_of(sampled)
            counted = self._lengths.get(epoch, length)
            if length != counted:
                raise FullKeyError(
                    self._key,
                    f"gave epoch {epoch} a length of {counted:,} before training, and {length:,} "
                    "now, so the run's schedule would be wrong. A sampler may depend only on "
                    "the epoch, its own attributes and the global random generators",
                )
            yield epoch, sampled

    def _passes_from(self, first_epoch: int) -> Iterator[Pass]:
        sampler = self._unused_copy()
        epoch = 0 if self._has_state else first_epoch
        while True:
            sampled = self._draw(sampler, epoch)
            if epoch >= first_epoch:
                yield sampled
            epoch += 1

    def _unused_copy(self) -> Any:
        """Copy the sampler, but not any dataset that it holds."""
        shared = {id(self._dataset): self._dataset}
        for sampler in _nested_samplers(self._sampler):
            for value in getattr(sampler, "__dict__", {}).values():
                if isinstance(value, torch_data.Dataset):
                    shared[id(value)] = value
        try:
            return copy.deepcopy(self._sampler, shared)
        except TypeError as error:
            cause = f"its sampler can't be copied, as a resume needs ({describe_error(error)})"
            raise FullKeyError(self._key, cause) from error

    def _draw(self, sampler: Any, epoch: int) -> Pass:
        edges = None
        if sampler is None:
            rows = stored_order([self._seed, epoch, ORDER_STREAM], self._size)[:]
        elif self.counts_batches:
            rows, edges = self._join_batches(self._list_epoch(sampler, epoch))
        else:
            rows = self._as_rows(self._list_epoch(sampler, epoch))

        if self._drop_last and self._batch_size:
            rows = rows[: len(rows) - len(rows) % self._batch_size]
        if not len(rows):
            what = "no whole batch, and drop_last is set" if self._drop_last else "no examples"
            raise FullKeyError(self._key, f"epoch {epoch} has {what}")
        return Pass(rows, edges)

    def _list_epoch(self, sampler: Any, epoch: int) -> list[Any]:
        most = max(_MOST_ITEMS, _MOST_ITEMS_PER_EXAMPLE * self._size)
        with preserve_generators():
            reseed(self._seed, "sampler", epoch)
            for nested in _nested_samplers(sampler):
                if hasattr(nested, "set_epoch"):
                    nested.set_epoch(epoch)
            # A batch is copied as it comes, since a sampler may fill the same list again.
            items = map(copy.copy, sampler) if self.counts_batches else sampler
            listed = list(islice(items, most if self.may_vary else None))
        if self.may_vary and len(listed) == most:
            cause = f"its epoch does not end after {most:,} items. Have it stop after one pass"
            raise FullKeyError(self._key, cause)
        return listed

    def _join_batches(self, batches: list[Any]) -> tuple[Rows, Rows]:
        for batch in batches:
            if np.ndim(batch) == 0 or len(batch) == 0:
                cause = f"each batch must be a list of at least one index, not {batch!r:.60}"
                raise FullKeyError(self._key, cause)
        edges = np.cumsum([0, *map(len, batches)])
        return self._as_rows(list(chain.from_iterable(batches))), edges

    def _as_rows(self, indices: list[Any]) -> Rows:
        if not indices:
            return np.arange(0)
        if isinstance(indices[0], list):
            cause = "its sampler gives whole batches. Give that as the batch_sampler instead"
            raise FullKeyError(self._key, cause)
        rows = np.asarray(indices)
        if rows.ndim != 1 or rows.dtype.kind not in "iu":
            cause = f"each index must be a whole number, not {indices[0]!r:.60}"
            raise FullKeyError(self._key, cause)
        outside = rows[(rows < 0) | (rows >= self._size)]
        if len(outside):
            cause = f"gives the index {outside[0]}, and the dataset has {self._size:,} examples"
            raise FullKeyError(self._key, cause)
        return rows.astype(np.int64)


def _length_of(sampled: Pass) -> int:
    return len(sampled.rows) if sampled.edges is None else len(sampled.edges) - 1


def _nested_samplers(sampler: Any) -> Iterator[Any]:
    """Yield a sampler, and then each one that it wraps, as torch's `BatchSampler` does."""
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", getattr(sampler, "batch_sampler", None))


def _refuse_dividing_among_ranks(key: str, sampler: Any) -> None:
    for nested in _nested_samplers(sampler):
        ranks = getattr(nested, "num_replicas", None) or getattr(nested, "world_size", None)
        if isinstance(ranks, int) and ranks > 1:
            raise FullKeyError(
                key,
                f"its {type(nested).__name__} divides the data among {ranks} ranks, and the "
                "harness divides each batch itself. Use the sampler of a single process, such "
                "as shuffle=True, and the batch size of all ranks together",
            )
