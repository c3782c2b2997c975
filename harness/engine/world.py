"""The device that this process trains on, and its place among the ranks of a run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Number = TypeVar("Number", float, Tensor)


@dataclass(frozen=True)
class World:
    """The world of a process that trains alone, in which each collective returns what it is given.

    On several ranks, `harness.distributed.world.DistributedWorld` takes its place. So every rank
    must call these methods at the same points, and in the same order.
    """

    device: torch.device
    rank: int = 0
    size: int = 1

    def all_reduce_max(self, *values: int) -> tuple[int, ...]:
        """Return each value's maximum over the ranks."""
        return values

    def all_reduce_sum(self, value: Number) -> Number:
        """Return the value's sum over the ranks. A tensor stays on its device."""
        return value

    def start_max(self, *values: int) -> Callable[[], tuple[int, ...]]:
        """Start an `all_reduce_max`, and return a function that waits for its result."""
        return lambda: values

    def start_sum(self, value: float) -> Callable[[], float]:
        """Start an `all_reduce_sum` of a number, and return a function that waits for it."""
        return lambda: value

    def any(self, condition: bool) -> bool:
        """Return whether `condition` is true on at least one rank."""
        return bool(self.all_reduce_max(condition)[0])

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order, on every rank."""
        return [value]

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite these tensors, in place, with the values that they have on rank 0."""

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Call `work` on rank 0 alone. Every rank gets its result, or raises its refusal."""
        return work()
