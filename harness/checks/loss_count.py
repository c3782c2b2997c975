"""Find out what the loss of a subclass of one of our tasks is a mean over.

Ours are means over a batch's real targets. A subclass's own loss may instead be a mean over its
examples, as the mean of each sequence's mean is. The two differ only where examples have unequal
numbers of targets, so such a batch is looked for, and both accounts are tried on it.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from harness.checks.batch_split import loss_survives_split, select_rows
from harness.checks.samples import Sample
from harness.checks.task import NotSure, is_overridden
from harness.engine.findings import COUNTS
from harness.engine.task import set_findings
from harness.engine.train_state import TrainState
from harness.system.tensors import tensors_equal
from harness.tasks.supervised import Supervised

_QUESTION = (
    "Set it to targets if the loss is a mean over the batch's real targets, or to examples if it "
    "is a mean over its examples"
)


def find_count(task: Supervised, state: TrainState, samples: Iterable[Sample]) -> str:
    """Return `examples` or `targets`. Call this in a trial. It raises NotSure if it can't tell."""
    findings = task.engine_findings
    try:
        set_findings(task, replace(findings, count="targets"))
        for index, sample in enumerate(samples):
            if index == 0 and not _predicts_the_batchs_target(task, state, sample):
                return "examples"  # the targets can't be counted without calling the model
            if not is_overridden(task, "loss"):
                break
            if _has_unequal_counts(task, sample):
                return _account_that_fits(task, state, sample)
        return "targets"
    finally:
        set_findings(task, findings)


def _predicts_the_batchs_target(task: Supervised, state: TrainState, sample: Sample) -> bool:
    """Return whether `predict` gives the very target that `loss_count` would count."""
    if not is_overridden(task, "predict"):
        return True
    counted = task.target_to_count(sample.batch)
    with suppress(Exception):  # it may need train mode
        _, predicted = task.predict(state.model, sample.batch)
        return counted is not None and tensors_equal(predicted, counted)
    return False


def _has_unequal_counts(task: Supervised, sample: Sample) -> bool:
    counts = set()
    for row in range(sample.size):
        counts.add(float(task.loss_count(select_rows(sample, slice(row, row + 1))) or 0))
    return len(counts) > 1


def _account_that_fits(task: Supervised, state: TrainState, sample: Sample) -> str:
    fits = {}
    for count in COUNTS:
        set_findings(task, replace(task.engine_findings, count=count))
        fits[count] = loss_survives_split(state, sample)
    if fits["targets"] is None or fits["examples"] is None:
        cause = (
            "the examples have unequal numbers of targets, and the task's loss is random or can't "
            "be computed for one example, so what it is a mean over can't be measured"
        )
        raise NotSure("task.count", cause, _QUESTION, likeliest="targets")
    # If neither fits, the loss is no mean, which gets its warning where batches are split.
    return "examples" if fits["examples"] and not fits["targets"] else "targets"
