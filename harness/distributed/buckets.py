"""A DistributedDataParallel over a list of parameters, which never wraps the user's model.

It is handed the finished loss, and finds the parameters in that loss's graph. So a task may call
the model as often as it likes, call its layers, or take gradients of its own on the way.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from harness.distributed.backward_graph import BackwardGraph
from harness.engine.losses import set_gradients_aside

_BUCKET_MEGABYTES_ON_CPU = 4
"""gloo gains little from large messages, and small ones start sooner. GPUs take torch's default."""


class Buckets:
    """Averages the gradients of fixed parameters over the ranks. Building it is no collective.

    Under `find_unused_parameters`, DDP never rearranges its buckets. Each sum is then made in the
    same order in every update, which an exact resume on more than two ranks needs.
    """

    def __init__(
        self, parameters: Sequence[Tensor], device: torch.device, shares_memory: bool
    ) -> None:
        self._parameters = parameters
        self._layouts = _layouts(parameters)
        self._holder = _Holder(_vectors_first(parameters), device)
        # DDP would move present gradients into its buckets, and then divide them by the number of
        # ranks. It multiplies all later ones by the inverse, which rounds differently.
        with set_gradients_aside(parameters), ExitStack() as refreeze:
            for parameter in parameters:
                if not parameter.requires_grad:  # DDP would leave it out, and other ranks train it
                    parameter.requires_grad_(True)
                    refreeze.callback(parameter.requires_grad_, False)
            self._accumulators = {p: get_gradient_edge(p).node for p in parameters}
            self._ddp = DistributedDataParallel(
                self._holder,
                init_sync=False,
                find_unused_parameters=True,
                gradient_as_bucket_view=shares_memory,
                bucket_cap_mb=_BUCKET_MEGABYTES_ON_CPU if device.type == "cpu" else None,
            )

    def still_fit(self) -> bool:
        """Return whether each parameter has kept its shape, its type and its order in memory.

        DDP writes a gradient into its bucket in the old order, and would read it in the new one.
        """
        return _layouts(self._parameters) == self._layouts

    def hear_all_of(self, graph: BackwardGraph) -> bool:
        """Return whether DDP's hooks are on the graph's nodes that accumulate these gradients.

        A parameter gets a new node when it is cast or moved, even there and back. DDP would then
        take it for unused, and leave its gradient as it is on each rank.
        """
        known = self._accumulators
        return all(known.get(leaf, node) is node for node, leaf in graph.leaves.items())

    def exchange_during_backward(self, loss: Tensor | float) -> None:
        """Make the loss's backward pass, and send each bucket as soon as it is complete."""
        self._holder.reset_gradients()
        self._mark_gradients_as_used()
        self._ddp(loss).backward()

    def exchange_now(self) -> None:
        """Send the gradients as they are."""
        self.exchange_during_backward(0.0)

    def _mark_gradients_as_used(self) -> None:
        """Make DDP count a parameter as used exactly if it has a gradient, or is about to get one.

        DDP's own record is of every backward pass since its last exchange. That takes in those of
        hooks and other optimizers, and misses a gradient that a loss has assigned. torch has no
        public way to correct it.
        """
        reducer = self._ddp.reducer
        reducer._reset_state()
        for index, parameter in enumerate(self._holder.parameters()):
            if parameter.grad is not None:
                reducer._autograd_hook(index)  # type: ignore[attr-defined]


class _Holder(nn.Module):
    """Shows DDP the parameters, and two numbers of its own that travel in their last bucket."""

    def __init__(self, parameters: Sequence[Tensor], device: torch.device) -> None:
        super().__init__()
        for index, parameter in enumerate(parameters):
            # `register_parameter` would refuse a plain tensor, which a task may train.
            self._parameters[str(index)] = parameter  # type: ignore[assignment]
        dtype = parameters[-1].dtype.to_real() if parameters else torch.float32
        self.anchor = nn.Parameter(torch.zeros((), dtype=dtype, device=device))
        """It is in every graph, since DDP does nothing in a pass that reaches no parameter."""
        self.spare = nn.Parameter(torch.zeros((), dtype=dtype, device=device))
        """It is in no graph, or DDP would print advice to turn `find_unused_parameters` off."""

    def reset_gradients(self) -> None:
        """Give the spare a gradient, since DDP waits for the device if a parameter has none."""
        self.anchor.grad = None
        if self.spare.grad is None:
            self.spare.grad = torch.zeros_like(self.spare)

    def forward(self, loss: Tensor | float) -> Tensor:
        return self.anchor + loss


def _vectors_first(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Order the parameters for DDP, which sends them from the end, and never out of turn.

    A block often declares its norms last and runs them first. Their gradients would then hold up
    the block's large ones. Vectors are small, so all of them can wait for the last bucket.
    """
    return sorted(parameters, key=lambda parameter: parameter.ndim > 1)


def _layouts(parameters: Sequence[Tensor]) -> list[tuple[object, ...]]:
    return [(parameter.shape, parameter.dtype, parameter.stride()) for parameter in parameters]
