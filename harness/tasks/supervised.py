"""Tasks that compare a model's output with a target."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from harness.engine.protocols import Task
from harness.errors import FullKeyError, number, one_of, suggest


@dataclass(frozen=True, kw_only=True)
class Supervised(Task):
    """A batch is (inputs..., target), or a dict whose other items are the model's arguments."""

    target_key: str = "labels"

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


@dataclass(frozen=True, kw_only=True)
class Classification(Supervised):
    """Cross-entropy and accuracy. Validation loss is never smoothed."""

    label_smoothing: float = 0.0

    monitor = "val_accuracy:max"
    targets = ("classes",)

    def __post_init__(self) -> None:
        number("label_smoothing", self.label_smoothing, 0, 1)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return F.cross_entropy(*self.predict(model, batch), label_smoothing=self.label_smoothing)

    def metrics(self, model: nn.Module, batch: Any) -> Mapping[str, Tensor]:
        logits, target = self.predict(model, batch)
        correct = (logits.argmax(1) == target).view(len(target), -1).float().mean(1)
        counted = (target != -100).sum().clamp(min=1) / target.numel()  # as the loss skips padding
        return {"loss": F.cross_entropy(logits, target), "accuracy": correct / counted}


@dataclass(frozen=True, kw_only=True)
class Regression(Supervised):
    """Mean squared (`mse`), absolute (`l1`) or `huber` error, and the mean absolute error."""

    criterion: str = "mse"

    targets = ("values",)

    def __post_init__(self) -> None:
        object.__setattr__(self, "criterion", one_of("criterion", self.criterion, _CRITERIA))

    def predict(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        output, target = super().predict(model, batch)
        if output.squeeze().shape != target.squeeze().shape:
            shapes = f"{tuple(output.shape)} and the target {tuple(target.shape)}"
            raise FullKeyError("model", f"its output is {shapes}")
        # (N, 1) against (N,) would broadcast to (N, N), and train on nonsense.
        return output.float(), target.reshape(output.shape).float()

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


@dataclass(frozen=True, kw_only=True)
class NextToken(Supervised):
    """Cross-entropy in nats a token, and perplexity.

    A batch is (tokens, next tokens), or one tensor of tokens, which is shifted here.
    """

    targets = ("tokens",)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        if isinstance(batch, Tensor):
            batch = batch[:, :-1], batch[:, 1:]
        logits, target = self.predict(model, batch)
        return F.cross_entropy(logits.flatten(0, 1), target.flatten())

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        return {**means, "perplexity": math.inf if means["loss"] > 700 else math.exp(means["loss"])}
