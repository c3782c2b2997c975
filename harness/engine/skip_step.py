"""Let hooks look at an update's gradients, and leave the update out."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from harness.engine.train_state import TrainState
from harness.engine.world import World
from harness.errors import RunError
from harness.system.tensors import tensors_equal


class StepSkipped(Exception):
    """Leaves an update that a hook has asked to skip, even from inside an optimizer's closure."""


class SkipStep:
    """Runs the hooks' `on_gradients`, and skips the update on all ranks if one hook asks to."""

    def __init__(self, train_state: TrainState, world: World, call_hooks: Callable[[], None]):
        self._modules = (train_state.model, train_state.task_modules)
        self._world = world
        self._call_hooks = call_hooks
        self._is_asking = False
        self._is_requested = False
        self._saved_buffers: list[dict[str, Tensor]] = []

    def save_buffers(self) -> None:
        """Copy the buffers before the forward passes, in which a bad batch would spoil them."""
        self._saved_buffers = []
        for module in self._modules:
            copies = {name: buffer.detach().clone() for name, buffer in module.named_buffers()}
            self._saved_buffers.append(copies)

    def ask_hooks(self) -> None:
        """Call `on_gradients`. If a hook asks to skip, restore the buffers and raise."""
        self._is_requested = False
        self._is_asking = True
        try:
            self._call_hooks()
        finally:
            self._is_asking = False
        if self._world.any(self._is_requested):
            self._restore_buffers()
            raise StepSkipped

    def request(self) -> None:
        """Ask for the current update to be skipped."""
        if not self._is_asking:
            raise RunError("engine.skip_update() can be called only in a hook's on_gradients")
        self._is_requested = True

    @torch.no_grad()
    def _restore_buffers(self) -> None:
        for module, saved in zip(self._modules, self._saved_buffers, strict=True):
            for name, buffer in module.named_buffers():
                value = saved.get(name, buffer)
                if value.shape == buffer.shape and not tensors_equal(value, buffer):
                    buffer.copy_(value)
