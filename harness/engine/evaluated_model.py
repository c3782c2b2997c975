"""The model that a run's metrics describe: the trained one, unless a hook swaps it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import nn

from harness.engine.precision import autocast
from harness.engine.randomness import preserve_generators

if TYPE_CHECKING:
    from harness.engine.loop import Engine


class EvaluatedModel:
    """Asks the hooks for the model to evaluate, at most once for each update's metrics."""

    def __init__(self) -> None:
        self._model: nn.Module | None = None
        self._step = 0

    def current(self, engine: Engine) -> nn.Module:
        """Return the model, and keep it until the next update."""
        self._model = self._kept_or_new(engine)
        self._step = engine.step
        return self._model

    def forget(self) -> None:
        """Drop the model that was kept, since the weights have been replaced."""
        self._model = None

    @contextmanager
    def lend(self, engine: Engine) -> Iterator[nn.Module]:
        """Yield the model as an evaluation would call it, and undo the effects of those calls."""
        state = engine.train_state
        with preserve_generators(state.device):
            # It is not kept for an evaluation, since hooks may yet change the weights.
            model = self._kept_or_new(engine)
        with (
            preserve_generators(state.device),
            state.task_state.preserve(),
            state.model_attributes.undo_counting(model),
            state.eval_mode(model),
            state.task_in_eval_mode(),
            torch.no_grad(),
            autocast(engine.trainer, state.device),
        ):
            yield model

    def _kept_or_new(self, engine: Engine) -> nn.Module:
        if self._model is not None and self._step == engine.step:
            return self._model
        model = engine.model
        for swap in engine.listeners["model_to_evaluate"].values():
            model = swap(engine, model)
        return model
