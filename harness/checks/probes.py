"""Fill in the record of what the user's model and loss are like, before training."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace

import torch
from torch import nn

from harness.checks.label_shift import probe_labels
from harness.checks.samples import Samples
from harness.checks.target_source import find_target_source
from harness.checks.task import is_overridden
from harness.checks.trial import trial
from harness.engine.findings import Findings
from harness.engine.precision import autocast
from harness.engine.task import Task
from harness.engine.train_state import TrainState
from harness.engine.trainer import Trainer
from harness.errors import FullKeyError, join_names, prefix_keys
from harness.store.schema import DataInfo
from harness.system.tensors import to_device
from harness.tasks import Classification, NextToken, OwnLoss
from harness.tasks.supervised import Supervised


def findings_from_data(task: Task, info: DataInfo, device: torch.device) -> Findings:
    """Return what can be known from the task and the data, before there is a model."""
    class_weights = None
    if isinstance(task, Classification):
        with prefix_keys("task"):
            weights = task.weights_for(info)
        if weights is not None:
            class_weights = to_device(torch.tensor(weights), device)
    # Under the user's own `predict`, the target can't be known without calling the model.
    hides_target = isinstance(task, Supervised) and is_overridden(task, "predict")
    return Findings(
        counts_targets=not hides_target,
        class_weights=class_weights,
        data_is_tokens=info.targets == "tokens",
    )


def findings_from_model(state: TrainState, samples: Samples, trainer: Trainer) -> Findings:
    """Return the task's findings, with what calling the model on a few batches adds to them."""
    task = state.task
    if not isinstance(task, NextToken | OwnLoss):
        return task.engine_findings
    with trial(state), autocast(trainer, state.device), closing(samples.batches()) as batches:
        if isinstance(task, NextToken):
            return probe_labels(task, state.model, batches)
        return replace(task.engine_findings, target_source=find_target_source(state, batches))


def materialize_lazy_layers(state: TrainState, samples: Samples) -> None:
    """Give lazy layers their shapes, before an optimizer or another rank needs them."""
    for training in (False, True):  # an auxiliary head may run in train mode only
        if _lazy_tensors(state):
            with trial(state):
                state.model.train(training)
                samples.loss(state)
    unused = _lazy_tensors(state)
    if unused:
        cause = f"its lazy {join_names(unused)} are never used, so they have no shape"
        raise FullKeyError("model", cause)


def _lazy_tensors(state: TrainState) -> list[str]:
    tensors = state.parameters() | dict(state.model.named_buffers())
    return [name for name, tensor in tensors.items() if nn.parameter.is_lazy(tensor)]
