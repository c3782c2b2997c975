"""Scores of a whole validation set, from torchmetrics' counts and curves."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from harness.tasks.targets import IGNORED

SCORES = ("f1", "precision", "recall", "balanced_accuracy", "auroc")


class Scores:
    """Each is a plain mean over classes, taken as scikit-learn takes its `macro` ones.

    torchmetrics' own means would count a class that the set lacks as a score of zero.
    """

    sync_on_compute = True

    def __init__(self, names: Sequence[str], logits: Tensor) -> None:
        from torchmetrics.classification import MulticlassAUROC, MulticlassStatScores

        kinds = {
            "counts": MulticlassStatScores,
            **({"auroc": MulticlassAUROC} if "auroc" in names else {}),
        }
        options: dict[str, Any] = {"average": None, "ignore_index": IGNORED, "validate_args": False}
        self._names = names
        self._metrics: dict[str, Any] = {
            name: kind(num_classes=logits.shape[1], **options).to(logits.device)
            for name, kind in kinds.items()
        }

    def update(self, logits: Tensor, labels: Tensor) -> None:
        for name, metric in self._metrics.items():
            metric.update(logits.softmax(1) if name == "auroc" else logits, labels)

    def compute(self) -> dict[str, Tensor]:
        with warnings.catch_warnings(action="ignore"):  # of the classes that are left out below
            found = {
                name: metric.compute().cpu().double() for name, metric in self._metrics.items()
            }
        right, false, _, missed, support = found["counts"].unbind(1)
        present, seen = support > 0, support + false > 0
        by_class = {
            "f1": (2 * right / (2 * right + false + missed))[seen],
            "precision": (right / (right + false)).nan_to_num()[seen],
            "recall": (right / support).nan_to_num()[seen],
            "balanced_accuracy": (right / support)[present],
            "auroc": found.get("auroc", support)[present & (support < support.sum())],
        }
        return {name: by_class[name].mean() for name in self._names}

    def reset(self) -> None:
        for metric in self._metrics.values():
            metric.reset()
