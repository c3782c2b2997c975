"""For models that compute their own loss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from harness.engine.protocols import Task
from harness.errors import FullKeyError


class OwnLoss(Task):
    """Calls `model(**batch)` or `model(*batch)`, which returns the loss or something with one."""

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        if isinstance(batch, Mapping):
            output = model(**batch)
        else:
            output = model(*batch) if isinstance(batch, tuple | list) else model(batch)
        if isinstance(output, Mapping):
            loss = output.get("loss")
        else:
            loss = getattr(output, "loss", output[0] if isinstance(output, tuple) else output)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise FullKeyError("task", "own_loss needs the model to return its loss, as one number")
        return loss
