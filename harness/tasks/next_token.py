"""Language modelling."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from harness.engine.task import Count
from harness.tasks.auxiliary_loss import mask_of_right_padding, outputs_with_auxiliary_loss
from harness.tasks.packing import Packed, pack
from harness.tasks.supervised import Supervised, at_least_float32
from harness.tasks.targets import IGNORE_INDEX, count_targets, shift_left

_LARGEST_EXPONENT = 700
"""`math.exp` overflows a little above this."""


@dataclass(frozen=True, kw_only=True)
class NextToken(Supervised):
    """A task that trains a language model on cross-entropy, and reports its perplexity.

    A batch is (tokens, next tokens), a dict with the labels under `target_key`, or one tensor of
    tokens, which is shifted here. Labels that are the tokens themselves, as Hugging Face's are, are
    shifted too. `shift_labels` says whether they must be, and by default that is worked out.

    The loss is in nats a token. Whatever a Hugging Face model adds to its own cross-entropy, such
    as a router's balancing loss, is added here too.

    >>> task = NextToken(shift_labels=True)  # for {"input_ids": tokens, "labels": tokens}
    """

    shift_labels: bool | None = None

    targets = ("tokens",)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Return the mean cross-entropy of the labelled positions, plus any auxiliary loss."""
        if self.engine_findings.auxiliary_loss:
            cross_entropy, auxiliary_loss = self._loss_terms(model, batch)
            return cross_entropy + auxiliary_loss
        # The number of labelled positions varies, and each new shape would be compiled again.
        if hasattr(model, "_orig_mod"):
            return self._cross_entropy(model, batch)
        findings = self.engine_findings
        if findings.pack_rows:
            targets = shift_left(batch[self.target_key])
            packed = pack(batch["input_ids"], targets, findings.max_tokens)
            if packed:
                return self._packed_loss(model, packed)
        if findings.skip_unlabelled:
            return self.loss_skipping_unlabelled(model, batch)
        return self._cross_entropy(model, batch)

    def metrics(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        """Return the loss and, if the model adds to that, the cross-entropy alone."""
        has_other_loss = type(self).loss is not NextToken.loss
        if has_other_loss or not self.engine_findings.auxiliary_loss:
            return super().metrics(model, batch)
        cross_entropy, auxiliary_loss = self._loss_terms(model, batch)
        return {"loss": cross_entropy + auxiliary_loss, "cross_entropy": cross_entropy}

    def loss_skipping_unlabelled(self, model: Any, batch: Any) -> Tensor:
        """Return the same loss for a Hugging Face model, with logits only where there is a label.

        The output layer is much of a small model's work, so prompts and padding skip it.
        """
        labels = shift_left(batch[self.target_key])
        is_labelled = labels != IGNORE_INDEX
        with _logits_only_at(model, is_labelled):
            logits, _ = self.predict(model, batch)
        return F.cross_entropy(self._flat_logits(logits), labels[is_labelled])

    def loss_count(self, batch: Any) -> Count | None:
        """Return the number of tokens that are predicted."""
        if isinstance(batch, Tensor):
            return count_targets(batch[:, 1:])
        labels = self.target_to_count(batch)
        if labels is None:
            return None
        if self.engine_findings.shift_labels:
            labels = labels[:, 1:]
        return count_targets(labels)

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        """Add the perplexity, which is e to the power of the cross-entropy."""
        loss = means["loss"]
        if self.engine_findings.auxiliary_loss:
            loss = means.get("cross_entropy", loss)
        perplexity = math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)
        return {**means, "perplexity": perplexity}

    def _packed_loss(self, model: nn.Module, packed: Packed) -> Tensor:
        targets = packed.targets
        with ExitStack() as hooks:
            if self.engine_findings.skip_unlabelled:
                is_labelled = targets != IGNORE_INDEX
                hooks.enter_context(_logits_only_at(model, is_labelled))
                targets = targets[is_labelled]
            # With a cache, transformers would take a line for one text.
            output = model(packed.input_ids, position_ids=packed.position_ids, use_cache=False)
        return F.cross_entropy(self._flat_logits(output.logits), targets.flatten())

    def _cross_entropy(self, model: nn.Module, batch: Any) -> Tensor:
        if isinstance(batch, Tensor):
            batch = (batch[:, :-1], batch[:, 1:])
        logits, labels = self.predict(model, batch)
        if self.engine_findings.shift_labels:
            labels = shift_left(labels)
        return F.cross_entropy(self._flat_logits(logits), labels.flatten())

    def _loss_terms(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor | int]:
        """Return the cross-entropy and the model's auxiliary loss."""
        attention_mask = None
        # Our padded rows come with no mask, and a router would balance their padding too.
        if self.engine_findings.data_is_tokens and isinstance(batch, Mapping):
            attention_mask = mask_of_right_padding(batch[self.target_key])
        with outputs_with_auxiliary_loss(model, attention_mask) as outputs:
            cross_entropy = self._cross_entropy(model, batch)
        return cross_entropy, sum(output.loss for output in outputs)

    def _flat_logits(self, logits: Tensor) -> Tensor:
        """Return one row for each position. With the user's data, the type is as in their loop."""
        if self.engine_findings.data_is_tokens:
            logits = at_least_float32(logits)
        return logits.flatten(0, 1)


def _logits_only_at(model: Any, is_labelled: Tensor) -> AbstractContextManager[Any]:
    """Return a context in which the model's output layer is given only these positions."""

    def keep_labelled(layer: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        return inputs[0][is_labelled].unsqueeze(0)

    output_layer: nn.Module = model.get_output_embeddings()
    return output_layer.register_forward_pre_hook(keep_labelled)
