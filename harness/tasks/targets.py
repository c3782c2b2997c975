"""Targets that are class indices, of which some are padding."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from harness.engine.findings import TargetSource

IGNORE_INDEX = -100
"""torch's and Hugging Face's mark for a position that has no target."""


def count_targets(
    targets: Tensor, class_weights: Tensor | None = None, ignore_index: int = IGNORE_INDEX
) -> Tensor:
    """Return what cross-entropy divides by: the real targets, or the sum of their weights."""
    targets = targets.long()
    is_real = targets != ignore_index
    if class_weights is None:
        return is_real.count_nonzero()
    # Padding is looked up as class 0 and then masked, since selecting would wait for the device.
    return (class_weights[targets * is_real] * is_real).sum()


def shift_left(labels: Tensor) -> Tensor:
    """Return, at each position, the label of the next one. The last position has no target."""
    return F.pad(labels[..., 1:].long(), (0, 1), value=IGNORE_INDEX)


def batch_items(batch: Any) -> Mapping[Any, Any]:
    """Return a batch's items by key or, if it is no mapping, by index."""
    if isinstance(batch, Mapping):
        return batch
    if isinstance(batch, tuple | list):
        return dict(enumerate(batch))
    return {0: batch}


def targets_from(source: TargetSource, labels: Tensor) -> Tensor:
    """Return the targets that a model makes of a batch's labels, going by `source`."""
    if source.shifted:
        labels = labels[..., 1:]
    labels = labels.long()
    if source.pad is not None:
        labels = labels.masked_fill(labels == source.pad, source.ignore_index)
    return labels
