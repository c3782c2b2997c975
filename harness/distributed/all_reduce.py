"""Average the gradients of ranks that each hold the whole model, where DDP can't."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch
import torch.distributed as dist
from torch import Tensor

from harness.distributed.world import exchange_in_buckets
from harness.engine.exchange import GradientExchange
from harness.engine.world import World

# The kinds of gradient. Where the ranks differ, the highest decides.
_NONE = 0
_DENSE = 1
_SPARSE = 2


class AllReduceExchange(GradientExchange):
    """Averages the gradients once, after the last backward pass.

    Nothing overlaps, and in return it takes any gradients, including sparse ones.
    """

    def __init__(self, world: World, rescaled_tables: Sequence[Tensor] = ()) -> None:
        self._world = world
        self._rescaled_tables = rescaled_tables

    def finish(self, parameters: Sequence[Tensor]) -> None:
        """Leave the ranks' mean in each `.grad`. A parameter that no rank used still has none."""
        kinds = self._world.all_reduce_max(*[_gradient_kind(p) for p in parameters])
        dense_gradients = []
        for parameter, kind in zip(parameters, kinds, strict=True):
            if kind == _SPARSE:
                parameter.grad = self._sparse_mean(parameter)
            elif kind == _DENSE:
                if parameter.grad is None:  # only other ranks used it
                    parameter.grad = torch.zeros_like(parameter)
                dense_gradients.append(parameter.grad)
        ranks = self._world.size
        exchange_in_buckets(dense_gradients, lambda flat: dist.all_reduce(flat.div_(ranks)))
        agree_on_rescaled_rows(self._rescaled_tables)

    def _sparse_mean(self, parameter: Tensor) -> Tensor:
        """Sparse gradients differ in size from rank to rank, so they are sent as objects."""
        local = None if parameter.grad is None else parameter.grad.cpu()
        gradients = [gradient for gradient in self._world.gather(local) if gradient is not None]
        return (reduce(torch.add, gradients) / self._world.size).to(parameter.device)


@torch.no_grad()
def agree_on_rescaled_rows(tables: Sequence[Tensor]) -> None:
    """Give every rank the rows that any rank's embedding has shrunk to its `max_norm`.

    An embedding does that in place, to the rows that it looks up, so the ranks would drift apart.
    """
    for table in tables:
        sizes = table.abs().contiguous()
        dist.all_reduce(sizes, dist.ReduceOp.MIN)
        table.copy_(sizes.copysign_(table))


def _gradient_kind(parameter: Tensor) -> int:
    if parameter.grad is None:
        return _NONE
    return _SPARSE if parameter.grad.is_sparse else _DENSE
