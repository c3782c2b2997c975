"""Find out whether a language model's labels must be shifted by one position.

Hugging Face's convention is that the labels are a copy of the input, which the loss shifts. In
other code the dataset shifts them, or the model does.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from harness.engine.findings import Findings
from harness.engine.randomness import reseed
from harness.engine.task import set_findings
from harness.tasks import NextToken
from harness.tasks.targets import IGNORE_INDEX, count_targets

log = logging.getLogger(__name__)

_NOTICEABLE_CHANGE = 1e-3
"""An output has changed if it moves by this share of the largest move."""


def probe_labels(task: NextToken, model: nn.Module, batches: Iterable[Any]) -> Findings:
    """Return the task's findings, with what the first telling batch shows of its labels."""
    findings = task.engine_findings
    for batch in batches:
        labels = task.target_to_count(batch)
        if labels is None or labels.ndim != 2:
            return findings
        if findings.data_is_tokens:
            return _findings_for_our_data(task, model, batch, labels)
        if count_targets(labels[:, 1:]):  # a batch with no labels tells nothing
            return replace(findings, shift_labels=_needs_shift(task, model, batch, labels))
    return findings


def _findings_for_our_data(
    task: NextToken, model: nn.Module, batch: Any, labels: Tensor
) -> Findings:
    """Our data gives pairs that are shifted already, or dicts in Hugging Face's convention."""
    if not isinstance(batch, Mapping):
        return task.engine_findings
    findings = replace(task.engine_findings, shift_labels=True)
    # Selecting the labelled positions would wait for any other device than the CPU.
    if not (labels.is_cpu and hasattr(model, "get_output_embeddings")):
        return findings

    set_findings(task, findings)  # so that the loss that is compared with is shifted too
    try:
        skipping = task.loss_skipping_unlabelled(model, batch)
        usual = NextToken.loss(task, model, batch)
    except (RuntimeError, ValueError, AttributeError, IndexError):
        return findings
    return replace(findings, skip_unlabelled=math.isclose(skipping, usual, rel_tol=0.01))


def _needs_shift(task: NextToken, model: nn.Module, batch: Any, labels: Tensor) -> bool:
    """Return whether the labels copy an input that the model reads in order, and does not shift.

    One token of that input is changed. In a causal model that does not shift, the first output
    to change is the one at the same position.
    """
    key = _key_of_copied_input(task, batch, labels)
    if key is None:
        return False

    row, position = (labels[:, 1:] != IGNORE_INDEX).nonzero()[0].tolist()
    # Where the row is long enough, leave a position before it, to see if that one changes.
    position = max(position, min(1, labels.shape[1] - 2))
    altered = _with_other_token(batch, key, row, position)
    outputs = []
    for variant in (batch, altered):
        reseed("shift", device=labels.device)  # the same noise for both, if the model draws any
        logits, _ = task.predict(model, variant)
        outputs.append(logits[row].float())
    change = (outputs[0] - outputs[1]).abs().amax(1)
    has_changed = change > _NOTICEABLE_CHANGE * change.max()

    if has_changed[:position].any():
        log.warning(
            "task: the labels are a copy of an input that the model sees whole, "
            "so it can learn to copy"
        )
        return False
    if has_changed.any() and not has_changed[position]:
        return False  # only later outputs changed, so the model shifts by itself
    log.info("the labels are the input's tokens, so they are shifted by one")
    return True


def _key_of_copied_input(task: NextToken, batch: Any, labels: Tensor) -> Any:
    """Return the key or index of the input that equals the labels, position for position."""
    inputs = batch.items() if isinstance(batch, Mapping) else enumerate(batch[:-1])
    for key, tokens in inputs:
        if key == task.target_key or getattr(tokens, "shape", None) != labels.shape:
            continue
        # A row of one repeated token also equals itself shifted, and so tells nothing.
        if _match(labels, tokens) and not _match(labels[:, :-1], tokens[:, 1:]):
            return key
    return None


def _match(labels: Tensor, tokens: Tensor) -> bool:
    """Return whether there is a real label, and each one equals the token at its position."""
    is_real = labels.long() != IGNORE_INDEX
    return bool(is_real.any() and (labels == tokens)[is_real].all())


def _with_other_token(batch: Any, key: Any, row: int, position: int) -> Any:
    """Return a copy of the batch with one token replaced, by another that is in the vocabulary."""
    tokens = batch[key].clone()
    if tokens[row, position] == tokens.max():
        tokens[row, position] = tokens.min()
    else:
        tokens[row, position] = tokens.max()
    altered = dict(batch) if isinstance(batch, Mapping) else list(batch)
    altered[key] = tokens
    return altered
