"""The task for models that compute their own loss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from harness.engine.task import Count, Task
from harness.errors import FullKeyError
from harness.tasks.targets import batch_items, count_targets, targets_from


class OwnLoss(Task):
    """A task for a model that computes its own loss, as Hugging Face's models do.

    It calls `model(**batch)` or `model(*batch)`, which returns the loss or something with a `loss`.

    To weight micro-batches as the model would, the harness watches before training which of a
    batch's labels reach the model's cross-entropy, and this task counts those. With
    `count="examples"` it counts the batch's examples instead.

    >>> import torch
    >>> model = torch.nn.L1Loss()  # a module that returns a loss
    >>> OwnLoss().loss(model, (torch.tensor([1.0]), torch.tensor([3.0])))
    tensor(2.)
    """

    count: str | None = None

    def __init__(self, count: str | None = None) -> None:
        self.count = count

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Return the loss that the model computes."""
        if isinstance(batch, Mapping):
            output = model(**batch)
        elif isinstance(batch, tuple | list):
            output = model(*batch)
        else:
            output = model(batch)
        loss = _loss_in(output)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise FullKeyError("task", "own_loss needs the model to return its loss, as one number")
        return loss

    def loss_count(self, batch: Any) -> Count | None:
        """Return the number of targets that reach the model's cross-entropy, if that is known."""
        source = self.engine_findings.target_source
        if source is None:
            return None
        labels = batch_items(batch).get(source.key)
        if labels is None:  # a validation batch may have other keys
            return None
        targets = targets_from(source, labels)
        return count_targets(targets, source.class_weights, source.ignore_index)


def _loss_in(output: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("loss")
    if hasattr(output, "loss"):
        return output.loss
    if isinstance(output, tuple):
        return output[0]
    return output
