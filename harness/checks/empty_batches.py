"""Decide whether a micro-batch with nothing to count could spoil the gradient."""

from __future__ import annotations

import torch

from harness.checks.task import is_overridden
from harness.engine.task import Task
from harness.tasks import Classification, NextToken


def is_harmless_when_empty(task: Task, device: torch.device) -> bool:
    """Return whether the task's loss is sure to have a gradient of 0 where its count is 0.

    That holds for torch's cross-entropy, which gives an ignored label no gradient, even if the
    mean over all labels is 0/0. It need not hold for a mean that the user's code takes.
    """
    if not isinstance(task, Classification | NextToken):
        return False
    if any(is_overridden(task, method) for method in ("predict", "loss", "loss_count")):
        return False
    if device.type == "mps":  # it has kernels of its own, which the tests can't check
        return False
    findings = task.engine_findings
    if findings.auxiliary_loss:
        return False
    # The labels of a class of weight 0 count for nothing, and are not ignored.
    return findings.class_weights is None or bool(findings.class_weights.all())
