"""A task with three bad batches, for trying the spike guard: see docs/steering.md."""

from __future__ import annotations

from typing import Any

from torch import nn

from harness.tasks import NextToken

POISONED = (150, 300, 450)


class Poisoned(NextToken):
    """At those updates, the loss is multiplied by `times`."""

    def __init__(self, times: float, **options: Any) -> None:
        super().__init__(**options)
        self.times = times

    def loss(self, model: nn.Module, batch: Any) -> Any:
        loss = super().loss(model, batch)
        return loss * self.times if model.training and self.engine_step in POISONED else loss
