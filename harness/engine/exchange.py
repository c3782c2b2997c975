"""How the ranks combine their gradients."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, nn

_NO_CONTEXT = nullcontext()


class GradientExchange:
    """The exchange of a process that trains alone, which has nothing to exchange.

    `harness.distributed` has subclasses for ranks that each hold the whole model, and one for
    ranks that each hold a shard of it. To compute a gradient, the step calls `begin`, then
    `backward` for each micro-batch, and then `finish`.
    """

    needs_equal_passes = False
    """Whether every rank must make the same number of forward passes in an update."""

    def for_objective(self) -> GradientExchange:
        """Return the exchange that is to serve one optimizer, for the whole run."""
        return self

    def begin(self, parameters: Sequence[Tensor]) -> None:
        """Get ready to exchange these parameters' gradients, before the first forward pass."""

    def backward(self, loss: Tensor, is_last: bool) -> None:
        """Make one micro-batch's backward pass.

        `is_last` says that the gradients are complete after this one, so an exchange may begin
        during it.
        """
        loss.backward()

    def finish(self, parameters: Sequence[Tensor]) -> None:
        """Leave the ranks' mean gradient in each `.grad`, after the last backward pass."""

    def release(self) -> None:
        """Give up whatever is held for training. A later `begin` may take it up again."""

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
