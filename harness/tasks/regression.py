"""Regression on real values."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from harness.engine.task import Count
from harness.errors import FullKeyError, check_choice
from harness.tasks.supervised import Supervised, at_least_float32

_CRITERIA: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "huber": F.huber_loss,
}
_SCALED_SQUARE = "scaled_squared_error"


@dataclass(frozen=True, kw_only=True)
class Regression(Supervised):
    """A task that trains a model to predict numbers, and reports its mean absolute error.

    A batch is (inputs..., target), or a dict with the target under `target_key`. `criterion` is the
    loss: the mean squared (`mse`), absolute (`l1`) or `huber` error.

    Where the data has scaled its targets, the absolute error is in their own units, and comes with
    the root of the mean squared error.

    >>> import torch
    >>> batch = (torch.tensor([1.0]), torch.tensor([3.0]))
    >>> Regression(criterion="mse").loss(torch.nn.Identity(), batch)
    tensor(4.)
    """

    criterion: str = "mse"

    targets = ("values",)

    def __post_init__(self) -> None:
        criterion = check_choice("criterion", self.criterion, _CRITERIA)
        object.__setattr__(self, "criterion", criterion)

    def predict(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        """Return the output and the target, in one shape and type."""
        output, target = super().predict(model, batch)
        if output.squeeze().shape != target.squeeze().shape:
            shapes = f"{tuple(output.shape)} and the target {tuple(target.shape)}"
            raise FullKeyError("model", f"its output is {shapes}")
        output = at_least_float32(output)
        # (N, 1) against (N,) would broadcast to (N, N), and train on nonsense.
        return output, target.reshape(output.shape).to(output.dtype)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Return the criterion's mean over all of the batch's values."""
        output, target = self.predict(model, batch)
        return _CRITERIA[self.criterion](output, target)

    def loss_count(self, batch: Any) -> Count | None:
        """Return the number of values in the batch's target."""
        target = self.target_to_count(batch)
        return None if target is None else target.numel()

    def metrics(self, model: nn.Module, batch: Any) -> Mapping[str, Tensor]:
        """Return the loss and the mean absolute error."""
        output, target = self.predict(model, batch)
        metrics = {
            "loss": _CRITERIA[self.criterion](output, target),
            "absolute_error": F.l1_loss(output, target),
        }
        if self.engine_findings.target_scale:
            metrics[_SCALED_SQUARE] = F.mse_loss(output, target)
        return metrics

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        """Bring the errors back to the target's units, if the data has scaled it."""
        scale = self.engine_findings.target_scale
        if not scale or _SCALED_SQUARE not in means:
            return means
        summary = dict(means)
        summary["absolute_error"] *= scale
        summary["rms_error"] = scale * math.sqrt(summary.pop(_SCALED_SQUARE))
        return summary
