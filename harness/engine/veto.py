"""Let hooks look at an update's gradients, and leave the update out."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from harness.engine.modes import equal
from harness.engine.train_state import TrainState
from harness.engine.world import World


class Vetoed(Exception):
    """Leaves the update, even from inside an optimizer's closure."""


class Veto:
    """One rank's objection is enough."""

    def __init__(self, train_state: TrainState, world: World, show: Callable[[], None]) -> None:
        self._roots, self._world, self._show = (train_state.model, train_state.held), world, show
        self._is_raised: bool | None = None
        self._buffers: list[dict[str, Tensor]] = []

    def prepare(self) -> None:
        """Before the forward passes, in which a bad batch would spoil batch norm's statistics."""
        self._buffers = [{n: b.detach().clone() for n, b in r.named_buffers()} for r in self._roots]

    def ask(self) -> None:
        self._is_raised = False
        try:
            self._show()
            is_raised = self._world.all_reduce_max(self._is_raised)[0]
        finally:
            self._is_raised = None
        if is_raised:
            self._put_back()
            raise Vetoed

    def cast(self) -> bool:
        """Returns whether this is a moment at which it counts."""
        if self._is_raised is not None:
            self._is_raised = True
        return bool(self._is_raised)

    @torch.no_grad()
    def _put_back(self) -> None:
        for root, before in zip(self._roots, self._buffers, strict=True):
            for name, buffer in root.named_buffers():
                own = before.get(name, buffer)
                if own.shape == buffer.shape and not equal(own, buffer):
                    buffer.copy_(own)
