"""Tasks that compare a model's output with a target."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.engine.protocols import Adjusting, Count, Task
from harness.errors import FullKeyError, number, one_of, suggest
from harness.tasks.targets import IGNORED, counted, shifted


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

    def _target_of(self, batch: Any) -> Tensor | None:
        """None where it can't be known without the model, as under a subclass's `predict`."""
        if not type(self).predict.__module__.startswith("harness."):
            return None
        target = batch.get(self.target_key) if isinstance(batch, Mapping) else None
        target = batch[-1] if isinstance(batch, tuple | list) else target
        return target if isinstance(target, Tensor) else None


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

    def loss_count(self, batch: Any) -> Count | None:
        if (target := self._target_of(batch)) is None:
            return None
        return target[:, :1].numel() if target.is_floating_point() else counted(target)

    def metrics(self, model: nn.Module, batch: Any) -> Mapping[str, Tensor]:
        logits, target = self.predict(model, batch)
        # Probabilities are a target too, and then the likeliest class is the right one.
        labels = target.argmax(1) if target.is_floating_point() else target.long()
        correct = (logits.argmax(1) == labels).reshape(len(labels), -1).float().mean(1)
        real = counted(labels).clamp(min=1) / labels.numel()  # as the loss skips padding
        return {"loss": F.cross_entropy(_precise(logits), target), "accuracy": correct / real}

    def metric_count(self, name: str, batch: Any) -> Count | None:
        return Classification.loss_count(self, batch) if name == "accuracy" else None


def _precise(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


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
        output = _precise(output)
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


@dataclass(frozen=True, kw_only=True)
class NextToken(Supervised, Adjusting):
    """Cross-entropy in nats a token, and perplexity.

    A batch is (tokens, next tokens), or one tensor of tokens, which is shifted here. So are
    labels that are the tokens themselves, as Hugging Face's are.
    """

    targets = ("tokens",)
    _harness_shifts = False

    @property
    def shifts_labels(self) -> bool:
        return self._harness_shifts

    def adjust_to_model(self, model: nn.Module, batch: Any) -> None:
        labels, copied = self._target_of(batch), False
        if labels is not None and labels.ndim == 2:
            pairs = batch.items() if isinstance(batch, Mapping) else enumerate(batch[:-1])
            inputs = (v for k, v in pairs if k != self.target_key and isinstance(v, Tensor))
            copied = any(
                _agree(labels, tokens) and not _agree(labels[:, :-1], tokens[:, 1:])
                for tokens in inputs
                if tokens.shape == labels.shape
            )
        object.__setattr__(self, "_harness_shifts", copied)

    def loss_count(self, batch: Any) -> Count | None:
        labels = batch if isinstance(batch, Tensor) else self._target_of(batch)
        if labels is None:
            return None
        return counted(labels[:, 1:] if self.shifts_labels or labels is batch else labels)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        if isinstance(batch, Tensor):
            batch = batch[:, :-1], batch[:, 1:]
        logits, target = self.predict(model, batch)
        target = shifted(target) if self.shifts_labels else target
        return F.cross_entropy(logits.flatten(0, 1), target.flatten())

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        return {**means, "perplexity": math.inf if means["loss"] > 700 else math.exp(means["loss"])}


def _agree(labels: Tensor, tokens: Tensor) -> bool:
    real = labels.long() != IGNORED
    return bool(real.any() and (labels == tokens)[real].all())
