"""A task with three bad batches, for trying the spike guard: see docs/steering.md."""

from __future__ import annotations

from typing import Any

from torch import nn

from harness.tasks import NextToken

POISONED_STEPS = (150, 300, 450)


class Poisoned(NextToken):
    """Next-token prediction whose loss is multiplied by `times` at the `POISONED_STEPS`."""

    def __init__(self, times: float, **options: Any) -> None:
        super().__init__(**options)
        self.times = times

    def loss(self, model: nn.Module, batch: Any) -> Any:
        loss = super().loss(model, batch)
        if model.training and self.engine_step in POISONED_STEPS:
            return loss * self.times
        return loss
