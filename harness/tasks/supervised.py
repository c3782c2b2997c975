"""Tasks that compare a model's output with a target."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.engine.task import Count, Task
from harness.errors import FullKeyError, check_choice, suggest


@dataclass(frozen=True, kw_only=True)
class Supervised(Task):
    """A batch is (inputs..., target), or a dict whose other items are the model's arguments."""

    target_key: str = "labels"

    _harness_counts = True

    def predict(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        if isinstance(batch, tuple | list):
            output, target = model(*batch[:-1]), batch[-1]
        elif isinstance(batch, Mapping) and self.target_key in batch:
            inputs = {key: value for key, value in batch.items() if key != self.target_key}
            output = model(*inputs.values()) if len(inputs) == 1 else model(**inputs)
            target = batch[self.target_key]
        elif isinstance(batch, Mapping):
            hint = suggest(self.target_key, batch)
            raise FullKeyError("task.target_key", f"a batch has no {self.target_key}. {hint}")
        else:
            raise FullKeyError(
                "task", "a batch must be (input, target) or a dict: see task=own_loss"
            )
        return getattr(output, "logits", output), target

    def _target_of(self, batch: Any) -> Tensor | None:
        """None where it can't be known without the model, as under a subclass's `predict`."""
        if not (self._harness_counts and type(self).predict.__module__.startswith("harness.")):
            return None
        target = batch.get(self.target_key) if isinstance(batch, Mapping) else None
        target = batch[-1] if isinstance(batch, tuple | list) else target
        return target if isinstance(target, Tensor) else None


def precise(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


@dataclass(frozen=True, kw_only=True)
class Regression(Supervised):
    """Mean squared (`mse`), absolute (`l1`) or `huber` error, and the mean absolute error."""

    criterion: str = "mse"

    targets = ("values",)

    def __post_init__(self) -> None:
        object.__setattr__(self, "criterion", check_choice("criterion", self.criterion, _CRITERIA))

    def predict(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        output, target = super().predict(model, batch)
        if output.squeeze().shape != target.squeeze().shape:
            shapes = f"{tuple(output.shape)} and the target {tuple(target.shape)}"
            raise FullKeyError("model", f"its output is {shapes}")
        # (N, 1) against (N,) would broadcast to (N, N), and train on nonsense.
        output = precise(output)
        return output, target.reshape(output.shape).to(output.dtype)

    def loss_count(self, batch: Any) -> Count | None:
        return None if (target := self._target_of(batch)) is None else target.numel()

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return _CRITERIA[self.criterion](*self.predict(model, batch))

    def metrics(self, model: nn.Module, batch: Any) -> Mapping[str, Tensor]:
        pair = self.predict(model, batch)
        return {"loss": _CRITERIA[self.criterion](*pair), "absolute_error": F.l1_loss(*pair)}


_CRITERIA: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "huber": F.huber_loss,
}
