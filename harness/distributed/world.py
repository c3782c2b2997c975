"""The collectives of a run on several ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from harness.engine.world import Number, T, World
from harness.errors import InputError, RunError

_BUCKET_ELEMENTS = 2**24


@dataclass(frozen=True)
class DistributedWorld(World):
    """A `World` whose collectives go through torch.distributed."""

    control: Any = None
    """A CPU process group for decisions, so that agreeing on one never waits for a GPU."""

    def all_reduce_max(self, *values: int) -> tuple[int, ...]:
        """Return each value's maximum over the ranks."""
        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.control)
        return tuple(tensor.tolist())

    def all_reduce_sum(self, value: Number) -> Number:
        """Return the value's sum over the ranks. A tensor stays on its device."""
        if isinstance(value, Tensor):
            total = value.clone()
            dist.all_reduce(total)
            return total
        number = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(number, group=self.control)
        return number.item()

    def start_max(self, *values: int) -> Callable[[], tuple[int, ...]]:
        """Start an `all_reduce_max`, and return a function that waits for its result."""
        wait = self._start(torch.tensor(values, dtype=torch.int64), dist.ReduceOp.MAX)
        return lambda: tuple(wait().tolist())

    def start_sum(self, value: float) -> Callable[[], float]:
        """Start an `all_reduce_sum` of a number, and return a function that waits for it."""
        wait = self._start(torch.tensor(value, dtype=torch.float64), dist.ReduceOp.SUM)
        return lambda: wait().item()

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order, on every rank."""
        values = [value] * self.size
        dist.all_gather_object(values, value, self.control)
        return values

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite these tensors with rank 0's. Sparse and expanded ones count as constants."""
        writable = [tensor.detach() for tensor in tensors if _is_writable(tensor)]
        # As bytes, since the backends don't take every type.
        exchange_in_buckets(writable, lambda flat: dist.broadcast(flat.view(torch.uint8), 0))

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Call `work` on rank 0 alone. Every rank gets its result, or raises its refusal."""
        message: list[Any] = [None]
        if self.rank == 0:
            try:
                message = [work()]
            except (InputError, RunError) as error:
                message = [error]
        dist.broadcast_object_list(message, 0, self.control)
        (outcome,) = message
        if isinstance(outcome, Exception):
            raise outcome
        return cast(T, outcome)

    def _start(self, tensor: Tensor, operation: Any) -> Callable[[], Tensor]:
        work = dist.all_reduce(tensor, operation, self.control, async_op=True)

        def wait() -> Tensor:
            assert work is not None
            work.wait()
            return tensor

        return wait


def exchange_in_buckets(tensors: Sequence[Tensor], collective: Callable[[Tensor], object]) -> None:
    """Apply an in-place collective to many tensors, in a few messages and in a fixed order.

    Tensors of one device and type are joined into flat buckets, and get their new values back.
    """
    buckets: defaultdict[object, list[Tensor]] = defaultdict(list)
    elements = 0
    for tensor in tensors:
        elements += tensor.numel()
        buckets[tensor.device, tensor.dtype, elements // _BUCKET_ELEMENTS].append(tensor)

    for bucket in buckets.values():
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        parts = flat.split([tensor.numel() for tensor in bucket])
        for tensor, part in zip(bucket, parts, strict=True):
            tensor.copy_(part.view(tensor.shape))


def _is_writable(tensor: Tensor) -> bool:
    """Return False for a sparse tensor, and for an expanded one, whose elements share memory."""
    if tensor.layout != torch.strided:
        return False
    return tensor.is_contiguous() or 0 not in tensor.stride()
