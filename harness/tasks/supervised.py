"""What the tasks that compare a model's output with a target have in common."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from harness.engine.task import Task
from harness.errors import FullKeyError, suggest


@dataclass(frozen=True, kw_only=True)
class Supervised(Task):
    """A task whose batches hold the model's inputs and a target.

    A batch is (inputs..., target), or a dict that has the target under `target_key` and the
    model's arguments under its other keys.
    """

    target_key: str = "labels"
    count: str | None = None
    """What the loss is a mean over: `examples` or `targets`. None has it worked out."""

    def predict(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        """Call the model on a batch's inputs, and return its output with the batch's target."""
        if isinstance(batch, tuple | list):
            output = model(*batch[:-1])
            target = batch[-1]
        elif isinstance(batch, Mapping):
            output = self._call_with_mapping(model, batch)
            target = batch[self.target_key]
        else:
            cause = "a batch must be (input, target) or a dict: see task=own_loss"
            raise FullKeyError("task", cause)
        return getattr(output, "logits", output), target  # Hugging Face wraps its logits

    def target_to_count(self, batch: Any) -> Tensor | None:
        """Return the batch's target, from which `loss_count` counts what the loss is a mean over.

        It is None if the loss is a mean over examples, or if the target is not a tensor.
        """
        if self.engine_findings.count == "examples":
            return None
        target = None
        if isinstance(batch, tuple | list):
            target = batch[-1]
        elif isinstance(batch, Mapping):
            target = batch.get(self.target_key)
        return target if isinstance(target, Tensor) else None

    def _call_with_mapping(self, model: nn.Module, batch: Mapping[str, Any]) -> Any:
        if self.target_key not in batch:
            hint = suggest(self.target_key, batch)
            raise FullKeyError("task.target_key", f"a batch has no {self.target_key}. {hint}")
        inputs = {key: value for key, value in batch.items() if key != self.target_key}
        if len(inputs) == 1:  # by position, so that the model may call its argument anything
            return model(*inputs.values())
        return model(**inputs)


def at_least_float32(values: Tensor) -> Tensor:
    """Return half-precision values in float32, for an accurate loss, and others as they are."""
    return values.to(torch.promote_types(values.dtype, torch.float32))
