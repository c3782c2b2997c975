"""Scores of a whole validation set, from torchmetrics' counts and curves."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from harness.tasks.targets import IGNORE_INDEX

SCORES = ("f1", "precision", "recall", "balanced_accuracy", "auroc")


class Scores:
    """Collects a set's predictions, and computes the scores that `names` lists.

    Each is a plain mean over classes, taken as scikit-learn takes its `macro` ones. torchmetrics'
    own means would count a class that the set lacks as a score of zero.
    """

    sync_on_compute = True
    """The torchmetrics metrics inside gather from all ranks."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._metrics: dict[str, Any] = {}
        """They are made for the first batch, which shows the number of classes and the device."""

    def update(self, logits: Tensor, labels: Tensor) -> None:
        """Take in one batch."""
        if not self._metrics:
            self._metrics = self._build_metrics(logits)
        self._metrics["counts"].update(logits, labels)
        if "auroc" in self._metrics:
            self._metrics["auroc"].update(logits.softmax(1), labels)

    def compute(self) -> dict[str, Tensor]:
        """Return each score, over all the batches since the last `reset`."""
        with warnings.catch_warnings(action="ignore"):  # of the classes that are left out below
            computed = {name: m.compute().cpu().double() for name, m in self._metrics.items()}
        true_pos, false_pos, _, false_neg, support = computed["counts"].unbind(1)
        occurs = support > 0
        occurs_or_is_predicted = support + false_pos > 0

        f1 = 2 * true_pos / (2 * true_pos + false_pos + false_neg)
        precision = (true_pos / (true_pos + false_pos)).nan_to_num()
        recall = (true_pos / support).nan_to_num()
        by_class = {
            "f1": f1[occurs_or_is_predicted],
            "precision": precision[occurs_or_is_predicted],
            "recall": recall[occurs_or_is_predicted],
            "balanced_accuracy": recall[occurs],
        }
        if "auroc" in computed:  # a class's curve needs examples inside and outside it
            by_class["auroc"] = computed["auroc"][occurs & (support < support.sum())]
        return {name: by_class[name].mean() for name in self._names}

    def reset(self) -> None:
        """Forget the batches so far."""
        for metric in self._metrics.values():
            metric.reset()

    def _build_metrics(self, logits: Tensor) -> dict[str, Any]:
        from torchmetrics.classification import MulticlassAUROC, MulticlassStatScores

        options: dict[str, Any] = {
            "num_classes": logits.shape[1],
            "average": None,
            "ignore_index": IGNORE_INDEX,
            "validate_args": False,
        }
        metrics = {"counts": MulticlassStatScores(**options).to(logits.device)}
        if "auroc" in self._names:
            metrics["auroc"] = MulticlassAUROC(**options).to(logits.device)
        return metrics
