"""How the ranks combine their gradients."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, nn

_NO_CONTEXT = nullcontext()


class GradientExchange:
    """The exchange of a process that trains alone, which has nothing to exchange.

    `harness.distributed` has a subclass for ranks that each hold the whole model, and one for
    ranks that each hold a shard of it.
    """

    needs_equal_passes = False
    """Whether every rank must make the same number of forward passes in an update."""

    def micro_batch(self, is_last: bool) -> AbstractContextManager[None]:
        """Return the context for one micro-batch's forward and backward pass.

        `is_last` says that the gradients are complete after this one, so an exchange may begin
        during its backward pass.
        """
        return _NO_CONTEXT

    def finish(self, parameters: Sequence[Tensor]) -> None:
        """Leave the ranks' mean gradient in each `.grad`, after the last backward pass."""

    def gradient_receivers(self, parameters: Sequence[Tensor]) -> Iterable[Tensor]:
        """Return the tensors for which this rank's backward pass computes gradients."""
        return parameters

    def gradient_norm(self, gradients: Sequence[Tensor], order: int) -> Tensor:
        """Return the norm of the exchanged gradients, taken as one vector."""
        dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
        return nn.utils.get_total_norm(dense, order)

    def unequal_passes(self) -> AbstractContextManager[None]:
        """Return a context in which the ranks may make different numbers of forward passes."""
        return _NO_CONTEXT
