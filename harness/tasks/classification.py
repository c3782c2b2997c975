"""Classification, with class weights and scores of the whole set."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.engine.task import Adjusting, Count
from harness.errors import InputError, check_choice, check_float, check_list, require_extra, suggest
from harness.store.schema import DataInfo
from harness.tasks.scores import SCORES, Scores
from harness.tasks.supervised import Supervised, precise
from harness.tasks.targets import counted


@dataclass(frozen=True, kw_only=True, init=False)
class Classification(Supervised, Adjusting):
    """Cross-entropy and accuracy. Validation loss is never smoothed or weighted.

    `class_weights` is `balanced`, a list, or a mapping from class names. `scores` may name `f1`,
    `precision`, `recall`, `balanced_accuracy` and `auroc`.
    """

    label_smoothing: float = 0.0

    monitor = "val_accuracy:max"
    targets = ("classes",)
    # Not fields, since a subclass may have attributes of its own by these arguments' names.
    _harness_settings: ClassVar[Mapping[str, Any]] = {}
    _harness_weights: ClassVar[Tensor | None] = None
    _harness_scores: ClassVar[Scores | None] = None

    def __init__(
        self,
        *,
        target_key: str = "labels",
        label_smoothing: float = 0.0,
        class_weights: str | Sequence[float] | Mapping[str, float] | None = None,
        scores: str | Sequence[str] | None = None,
    ) -> None:
        if scores:
            names = [scores] if isinstance(scores, str) else check_list("scores", scores)
            scores = [check_choice("scores", name, SCORES) for name in names]
            require_extra("task.scores", "torchmetrics", "scores")
        weights = getattr(class_weights, "tolist", lambda: class_weights)()
        vars(self).update(target_key=target_key, label_smoothing=label_smoothing)
        vars(self).update(_harness_settings={"class_weights": weights, "scores": scores or None})
        self.__post_init__()

    def __post_init__(self) -> None:
        check_float("label_smoothing", self.label_smoothing, 0, 1)

    def adjust_to_data(self, info: DataInfo, on_device: Callable[[Tensor], Tensor]) -> None:
        if (given := self._harness_settings.get("class_weights")) is not None:
            vars(self).update(_harness_weights=on_device(torch.tensor(_weights(given, info))))

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        logits, target = self.predict(model, batch)
        if (weights := self._harness_weights) is not None:
            logits = precise(logits)
            weights = weights.to(logits.dtype)
        return F.cross_entropy(logits, target, weights, label_smoothing=self.label_smoothing)

    def loss_count(self, batch: Any) -> Count | None:
        return self._count_targets(batch, self._harness_weights)

    def metrics(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        logits, target = self.predict(model, batch)
        # Probabilities are a target too, and then the likeliest class is the right one.
        labels = target.argmax(1) if target.is_floating_point() else target.long()
        correct = (logits.argmax(1) == labels).reshape(len(labels), -1).float().mean(1)
        real = counted(labels).clamp(min=1) / labels.numel()  # as the loss skips padding
        found = {"loss": F.cross_entropy(precise(logits), target), "accuracy": correct / real}
        if not (names := self._harness_settings.get("scores")):
            return found
        scores = self._harness_scores or Scores(names, logits)
        vars(self).update(_harness_scores=scores)
        scores.update(precise(logits), labels)
        return {**found, "scores": scores}

    def metric_count(self, name: str, batch: Any) -> Count | None:
        unweighted = name == "accuracy" or (name == "loss" and self._harness_weights is not None)
        return self._count_targets(batch, None) if unweighted else None

    def _count_targets(self, batch: Any, weights: Tensor | None) -> Count | None:
        if (target := self._target_of(batch)) is None:
            return None
        if target.is_floating_point():  # probabilities, or a subclass's last item that is no target
            return target[:, :1].numel() if target.ndim > 1 else None
        return counted(target, weights)


def _weights(given: Any, info: DataInfo) -> list[float]:
    key, count = "class_weights", info.class_count
    if isinstance(given, str):
        check_choice(key, given, ["balanced"])
        if not (counts := info.class_counts):
            raise InputError(key, "balanced needs data whose classes are counted. Give a list")
        present = sum(map(bool, counts))
        return [sum(counts) / (present * own) if own else 0.0 for own in counts]
    if isinstance(given, Mapping):
        names, named = (
            info.classes or [*map(str, range(count))],
            {str(k): v for k, v in given.items()},
        )
        for name in named.keys() - set(names):
            raise InputError(key, f"there is no class {name}. {suggest(name, names)}")
        given = [named.get(name, 1) for name in names]
    weights = [check_float(key, weight) for weight in check_list(key, given)]
    if count and len(weights) != count:
        raise InputError(key, f"has {len(weights)} values for {count} classes")
    if not any(weights):
        raise InputError(key, "are all zero")
    return weights
