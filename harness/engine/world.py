"""The device this process trains on, and the other ranks if there are any."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from harness.errors import InputError, RunError

T = TypeVar("T")
Number = TypeVar("Number", float, Tensor)

_BUCKET = 2**24


@dataclass(frozen=True)
class World:
    """This process among the ranks of a run. Every rank must call each method alike."""

    device: torch.device
    rank: int = 0
    size: int = 1
    control: Any = None
    """A CPU group for decisions, so that agreeing on one never waits for a GPU."""

    def all_reduce_max(self, *values: int) -> tuple[int, ...]:
        if self.size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.control)
        return tuple(tensor.tolist())

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.control)
        return values

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0, and give every rank its result or its refusal."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [work()]
            except (InputError, RunError) as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, 0, self.control)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return cast(T, outcome[0])

    def all_reduce_sum(self, value: Number) -> Number:
        """The sum over the ranks. A tensor stays on its device."""
        if self.size == 1:
            return value
        if isinstance(value, Tensor):
            dist.all_reduce(summed := value.clone())
            return summed
        dist.all_reduce(number := torch.tensor(value, dtype=torch.float64), group=self.control)
        return number.item()

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Give every rank the values of rank 0. Sparse and expanded tensors are constants."""
        dense = [t.detach() for t in tensors if t.layout == torch.strided]
        writable = [t for t in dense if t.is_contiguous() or 0 not in t.stride()]
        _in_buckets(writable, lambda flat: dist.broadcast(flat.view(torch.uint8), 0))

    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """After the last backward pass, so that it holds for any model: DDP's hooks need the graph
        to be known. A parameter that no rank used keeps no gradient, as in one process."""
        kinds = self.all_reduce_max(
            *(0 if p.grad is None else 1 + p.grad.is_sparse for p in parameters)
        )
        dense = []
        for parameter, kind in zip(parameters, kinds, strict=True):
            own = parameter.grad
            if kind == 2:
                found = (g for g in self.gather(own if own is None else own.cpu()) if g is not None)
                parameter.grad = (reduce(torch.add, found) / self.size).to(parameter.device)
            elif kind:
                parameter.grad = torch.zeros_like(parameter) if own is None else own
                dense.append(parameter.grad)
        _in_buckets(dense, lambda flat: dist.all_reduce(flat.div_(self.size)))


def _in_buckets(tensors: Sequence[Tensor], exchange: Callable[[Tensor], object]) -> None:
    """Exchange many tensors in a few messages, always in the same order."""
    buckets: defaultdict[object, list[Tensor]] = defaultdict(list)
    for tensor, end in zip(tensors, accumulate(t.numel() for t in tensors), strict=True):
        buckets[tensor.dtype, end // _BUCKET].append(tensor)
    for bucket in buckets.values():
        exchange(flat := torch.cat([tensor.reshape(-1) for tensor in bucket]))
        for tensor, own in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(own.view(tensor.shape))
