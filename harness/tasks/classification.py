"""Classification, with class weights and scores of the whole set."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn import functional as F

from harness.engine.task import Count
from harness.errors import (
    InputError,
    check_choice,
    check_float,
    check_list,
    require_extra,
    suggest,
)
from harness.store.schema import DataInfo
from harness.tasks.scores import SCORES, Scores
from harness.tasks.supervised import Supervised, at_least_float32
from harness.tasks.targets import count_targets


@dataclass(frozen=True, kw_only=True)
class Classification(Supervised):
    """A task that trains a classifier on cross-entropy, and reports its accuracy.

    A batch is (inputs..., target), or a dict with the target under `target_key`. `label_smoothing`
    is that of torch's cross-entropy. `class_weights` is `balanced`, a list, or a mapping from class
    names. Neither applies to the validation loss. `scores` may name `f1`, `precision`, `recall`,
    `balanced_accuracy` and `auroc`.

    >>> import torch
    >>> logits = torch.zeros(1, 2)  # two classes that are equally likely
    >>> Classification().loss(torch.nn.Identity(), (logits, torch.tensor([0])))
    tensor(0.6931)
    """

    label_smoothing: float = 0.0
    class_weights: str | Sequence[float] | Mapping[str, float] | None = None
    scores: str | Sequence[str] | None = None

    monitor = "val_accuracy:max"
    targets = ("classes",)

    def __post_init__(self) -> None:
        object.__setattr__(self, "scores", _check_scores(self.scores))
        class_weights: object = self.class_weights
        if isinstance(class_weights, Tensor | np.ndarray):
            object.__setattr__(self, "class_weights", class_weights.tolist())
        check_float("label_smoothing", self.label_smoothing, 0, 1)

    def weights_for(self, info: DataInfo) -> list[float] | None:
        """Return the weight of each of this data's classes, or None if there are no weights."""
        if self.class_weights is None:
            return None
        if isinstance(self.class_weights, str):
            check_choice("class_weights", self.class_weights, ["balanced"])
            return _balanced_weights(info)
        if isinstance(self.class_weights, Mapping):
            return _check_weights(_weights_by_name(self.class_weights, info), info)
        return _check_weights(self.class_weights, info)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Return the cross-entropy, smoothed and weighted."""
        logits, target = self.predict(model, batch)
        weights = self.engine_findings.class_weights
        if weights is not None:
            logits = at_least_float32(logits)
            weights = weights.to(logits.dtype)
        return F.cross_entropy(logits, target, weights, label_smoothing=self.label_smoothing)

    def loss_count(self, batch: Any) -> Count | None:
        """Return the number of real targets, or the sum of their classes' weights."""
        return self._count(batch, self.engine_findings.class_weights)

    def metrics(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        """Return the plain cross-entropy, the accuracy, and any `scores`."""
        logits, target = self.predict(model, batch)
        # Probabilities are a target too, and then the likeliest class is the right one.
        labels = target.argmax(1) if target.is_floating_point() else target.long()
        is_correct = logits.argmax(1) == labels
        correct_share = is_correct.reshape(len(labels), -1).float().mean(1)
        # Padding is never predicted, and is left out of the accuracy as it is of the loss.
        real_share = count_targets(labels).clamp(min=1) / labels.numel()

        metrics: dict[str, Any] = {
            "loss": F.cross_entropy(at_least_float32(logits), target),
            "accuracy": correct_share / real_share,
        }
        if self.scores:
            self._set_scores.update(at_least_float32(logits), labels)
            metrics["scores"] = self._set_scores
        return metrics

    def metric_count(self, name: str, batch: Any) -> Count | None:
        """Return the number of real targets for the metrics that ignore class weights."""
        is_weighted = self.engine_findings.class_weights is not None
        if name == "accuracy" or (name == "loss" and is_weighted):
            return self._count(batch, class_weights=None)
        return None

    @cached_property
    def _set_scores(self) -> Scores:
        return Scores(self.scores or ())

    def _count(self, batch: Any, class_weights: Tensor | None) -> Count | None:
        target = self.target_to_count(batch)
        if target is None:
            return None
        if not target.is_floating_point():
            return count_targets(target, class_weights)
        if target.ndim > 1:  # probabilities, with the classes along the second dimension
            return target[:, :1].numel()
        return None  # a subclass's batch ends with something that is no target


def _check_scores(scores: Any) -> list[str] | None:
    if not scores:
        return None
    names = [scores] if isinstance(scores, str) else check_list("scores", scores)
    checked = [check_choice("scores", name, SCORES) for name in names]
    require_extra("task.scores", "torchmetrics", "scores")
    return checked


def _balanced_weights(info: DataInfo) -> list[float]:
    """Return weights under which each class that occurs counts the same, as in scikit-learn."""
    counts = info.class_counts
    if not counts:
        cause = "balanced needs data whose classes are counted. Give a list"
        raise InputError("class_weights", cause)
    examples = sum(counts)
    occurring = sum(count > 0 for count in counts)
    return [examples / (occurring * count) if count else 0.0 for count in counts]


def _weights_by_name(weights: Mapping[Any, float], info: DataInfo) -> list[float]:
    """Return the weights in the classes' order. A class that is not named has weight 1."""
    class_names = info.classes or [str(index) for index in range(info.class_count)]
    by_name = {str(name): weight for name, weight in weights.items()}
    for name in by_name:
        if name not in class_names:
            cause = f"there is no class {name}. {suggest(name, class_names)}"
            raise InputError("class_weights", cause)
    return [by_name.get(name, 1) for name in class_names]


def _check_weights(values: Any, info: DataInfo) -> list[float]:
    key = "class_weights"
    weights = [check_float(key, value) for value in check_list(key, values)]
    if info.class_count and len(weights) != info.class_count:
        raise InputError(key, f"has {len(weights)} values for {info.class_count} classes")
    if not any(weights):
        raise InputError(key, "are all zero")
    return weights
