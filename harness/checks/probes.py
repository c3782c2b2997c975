"""Fill in the record of what the user's model and loss are like, before training.

Each fact is taken from the first of these that has it: the user's key, the run's stored record,
our own data or model option, and a probe. A probe that is not sure asks for the key.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import torch
from torch import nn

from harness.checks import layers
from harness.checks.auxiliary_loss import has_auxiliary_loss
from harness.checks.label_shift import can_skip_unlabelled, labels_need_shift
from harness.checks.loss_count import find_count
from harness.checks.modes import restore_training_modes, set_training_modes
from harness.checks.packing import keeps_packed_rows_apart
from harness.checks.repeatability import check_repeatable, find_counters
from harness.checks.samples import Sample, Samples
from harness.checks.target_source import find_target_source
from harness.checks.task import NotSure, is_overridden
from harness.checks.trial import trial
from harness.engine.findings import Findings, TargetSource
from harness.engine.precision import autocast
from harness.engine.randomness import preserve_generators
from harness.engine.task import Task, set_findings
from harness.engine.train_state import TrainState
from harness.engine.trainer import Trainer
from harness.engine.world import World
from harness.errors import FullKeyError, join_names, prefix_keys
from harness.store.schema import DataInfo
from harness.system.tensors import to_device
from harness.tasks import Classification, NextToken, OwnLoss
from harness.tasks.auxiliary_loss import transformers_model
from harness.tasks.supervised import Supervised

T = TypeVar("T")

FACTS_OF_THE_LOSS = (
    "count",
    "shift_labels",
    "skip_unlabelled",
    "auxiliary_loss",
    "target_source",
    "repeatable",
)
"""These hold only for the task and the kind of batch that they were found on."""


def findings_from_data(task: Task, info: DataInfo, device: torch.device) -> Findings:
    """Return what follows from the task's settings and the data, before there is a model."""
    class_weights = None
    if isinstance(task, Classification):
        with prefix_keys("task"):
            weights = task.weights_for(info)
        if weights is not None:
            class_weights = to_device(torch.tensor(weights), device)
    return Findings(
        class_weights=class_weights,
        data_is_tokens=info.targets == "tokens",
        max_tokens=info.input_shape[0] if info.labels_are_inputs and info.input_shape else 0,
        target_scale=info.target_scale,
    )


@dataclass(frozen=True, kw_only=True)
class Probes:
    """Works out the facts about one model and task, and adds each to the task's findings."""

    state: TrainState
    samples: Samples
    info: DataInfo
    trainer: Trainer
    world: World
    recorded: Mapping[str, Any] | None
    """The stored record, or as much of it as still holds. None for a run that begins now."""

    def materialize_lazy_layers(self) -> None:
        """Give lazy layers their shapes, before an optimizer or another rank needs them."""
        for training in (False, True):  # an auxiliary head may run in train mode only
            if self._lazy_tensors():
                with trial(self.state):
                    self.state.model.train(training)
                    self.samples.loss(self.state)
        unused = self._lazy_tensors()
        if unused:
            cause = f"its lazy {join_names(unused)} are never used, so they have no shape"
            raise FullKeyError("model", cause)

    def settle_the_loss(self) -> None:
        """Settle whether labels are shifted, and what the loss counts."""
        task = self.state.task
        if isinstance(task, NextToken):
            self._note(shift_labels=self._shift_labels(task))
            self._note(auxiliary_loss=self._auxiliary_loss(task))
            self._note(skip_unlabelled=self._skip_unlabelled(task))
            self._note(pack_rows=self._pack_rows(task))
        if isinstance(task, Supervised):
            self._note(count=self._count(task))
        elif isinstance(task, OwnLoss):
            source = self._target_source(task)
            self._note(target_source=source, count="targets" if source else "examples")

    def settle_the_modes(self) -> None:
        """Put the model in the modes that it trains in."""
        eval_modules = self._recorded("eval_modules")
        if eval_modules is None:
            eval_modules = set_training_modes(self.state, self.samples)
        else:
            restore_training_modes(self.state, eval_modules)
        self._note(eval_modules=tuple(eval_modules))

    def settle_the_head(self, stated: str | list[str] | None) -> None:
        """Settle the order of the layers, and which is the head. `stated` is `optimizer.head`."""
        model = self.state.model
        head = self._recorded("head")
        ordered = self._recorded("layers")
        if head is None or ordered is None:
            uses = self._parameter_uses(is_needed=not stated)
            stated_head = layers.stated_head(model, stated) if stated else []
            head = stated_head or layers.find_head(model, uses)
            ordered = layers.find_layers(model, uses, stated_head)
        self._note(head=tuple(head), layers=tuple(tuple(layer) for layer in ordered))

    def settle_repeatability(self) -> None:
        """Settle whether the run's losses repeat. Call it once the model is in its modes."""
        find_counters(self.state, self.samples, self.trainer)
        repeatable = self._recorded("repeatable")
        if repeatable is None:
            repeatable = check_repeatable(self.state, self.samples, self.trainer, self.world)
        self._note(repeatable=repeatable)

    def _shift_labels(self, task: NextToken) -> bool:
        if task.shift_labels is not None:
            return task.shift_labels
        if self._recorded("shift_labels") is not None:
            return bool(self._recorded("shift_labels"))
        if task.engine_findings.data_is_tokens and not is_overridden(task, "predict"):
            return self.info.labels_are_inputs
        with self._trial() as samples:
            batches = (sample.batch for sample in samples)
            return self._or_ask(lambda: labels_need_shift(task, self.state.model, batches))

    def _auxiliary_loss(self, task: NextToken) -> bool:
        if self._recorded("auxiliary_loss") is not None:
            return bool(self._recorded("auxiliary_loss"))
        if transformers_model(self.state.model) is None:
            return False
        with self._trial():
            return has_auxiliary_loss(task, self.state.model, self.samples.first().batch)

    def _skip_unlabelled(self, task: NextToken) -> bool:
        findings = task.engine_findings
        if findings.auxiliary_loss:  # it may be a function of all the logits
            return False
        is_ours = self.info.labels_are_inputs and not is_overridden(task, "predict")
        # Selecting the labelled positions would wait for any other device than the CPU.
        if not (is_ours and findings.shift_labels and self.state.device.type == "cpu"):
            return False
        if self._recorded("skip_unlabelled") is not None:
            return bool(self._recorded("skip_unlabelled"))
        with self._trial():
            return can_skip_unlabelled(task, self.state.model, self.samples.first().batch)

    def _pack_rows(self, task: NextToken) -> bool:
        findings = task.engine_findings
        is_ours = self.info.labels_are_inputs and not is_overridden(task, "predict")
        if not (is_ours and findings.shift_labels) or findings.auxiliary_loss:
            return False
        if self.recorded is not None:  # packing changes the rounding, so a run never takes it up
            return bool(self._recorded("pack_rows"))
        if transformers_model(self.state.model) is None:
            return False
        with self._trial() as samples:
            tokens = next(samples).batch["input_ids"]
            return keeps_packed_rows_apart(self.state.model, tokens, findings.max_tokens)

    def _count(self, task: Supervised) -> str:
        known = task.count or self._recorded("count")
        if known:
            return str(known)
        is_ours = not (is_overridden(task, "loss") or is_overridden(task, "predict"))
        if is_ours or is_overridden(task, "loss_count"):  # that one may build on ours
            return "targets"
        with self._trial() as samples:
            return self._or_ask(lambda: find_count(task, self.state, samples))

    def _target_source(self, task: OwnLoss) -> TargetSource | None:
        if (task.count or self._recorded("count")) == "examples":
            return None
        stored = self._recorded("target_source")
        if stored:
            source = TargetSource(**stored)
            if source.class_weights is None:
                return source
            return replace(source, class_weights=to_device(source.class_weights, self.state.device))

        with self._trial() as samples:
            probed = find_target_source(self.state, (sample.batch for sample in samples))
        if probed is None and task.count == "targets":
            raise FullKeyError(
                "task.count",
                "is targets, and the model's loss is no mean of one cross-entropy over labels of "
                "the batch. Count them in a subclass's loss_count(batch)",
            )
        return probed

    def _parameter_uses(self, is_needed: bool) -> list[str]:
        model = self.state.model
        if layers.declares_its_order(model) or self._recorded("layers_are_as_declared"):
            return []
        with preserve_generators(self.state.device), trial(self.state):
            uses = layers.parameter_uses(model, lambda: self.samples.loss(self.state))
        if not uses and is_needed and self.recorded is None:
            cause = "the order in which the model's layers run can't be seen"
            question = "Set it to the name of the output layer"
            raise NotSure("optimizer.head", cause, question, likeliest=None)
        return uses

    def _or_ask(self, probe: Callable[[], T]) -> T:
        """A run that has begun can't take a new key, so there the likeliest answer must do."""
        try:
            return probe()
        except NotSure as doubt:
            if self.recorded is None:
                raise
            return cast(T, doubt.likeliest)

    @contextmanager
    def _trial(self) -> Iterator[Iterator[Sample]]:
        with (
            preserve_generators(self.state.device),
            trial(self.state),
            autocast(self.trainer, self.state.device),
            closing(self.samples.batches()) as samples,
        ):
            yield samples

    def _recorded(self, fact: str) -> Any:
        return (self.recorded or {}).get(fact)

    def _note(self, **facts: Any) -> None:
        task = self.state.task
        set_findings(task, replace(task.engine_findings, **facts))

    def _lazy_tensors(self) -> list[str]:
        tensors = self.state.parameters() | dict(self.state.model.named_buffers())
        return [name for name, tensor in tensors.items() if nn.parameter.is_lazy(tensor)]


def describe_findings(task: Task) -> str:
    """Return the record on one line, with the keys that would override it."""
    findings = task.engine_findings
    facts = []
    if is_overridden(task, "loss_count"):
        facts.append("the loss is a mean over what the task's loss_count gives")
    elif findings.count:
        facts.append(f"the loss is a mean over {findings.count} (task.count)")
    else:
        facts.append("the loss is taken for a mean over examples")
    if findings.shift_labels and is_overridden(task, "loss"):
        facts.append("labels are shifted by NextToken's loss, if it is called (task.shift_labels)")
    elif findings.shift_labels is not None:
        shifted = "shifted by one" if findings.shift_labels else "used as they are"
        facts.append(f"labels are {shifted} (task.shift_labels)")
    if findings.auxiliary_loss:
        facts.append("the model's auxiliary loss is added to NextToken's cross-entropy")
    if findings.pack_rows:
        facts.append("rows are packed, in place of padding")
    if findings.head:
        modules = dict.fromkeys(name.rpartition(".")[0] or name for name in findings.head)
        facts.append(f"the head is {join_names(modules)} (optimizer.head)")
    if findings.eval_modules:
        modules_in_eval = join_names(name or "the model" for name in findings.eval_modules)
        facts.append(f"staying in eval mode, as they were left: {modules_in_eval}")
    return "; ".join(facts)
