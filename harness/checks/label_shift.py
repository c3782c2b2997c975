"""Find out whether a language model's labels must be shifted by one position.

Hugging Face's convention is that the labels are a copy of the input, which the loss shifts. In
other code the dataset shifts them, or the model does, or a subclass's `predict`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from harness.checks.task import NotSure
from harness.engine.randomness import reseed
from harness.tasks import NextToken
from harness.tasks.targets import IGNORE_INDEX, batch_items, count_targets

_NOTICEABLE_CHANGE = 1e-3
"""An output has changed if it moves by this share of the largest move."""
_QUESTION = (
    "Set it to true if each label is the token at the same position of the input, and the model "
    "does not shift them itself. Otherwise set it to false"
)


def labels_need_shift(task: NextToken, model: nn.Module, batches: Iterable[Any]) -> bool:
    """Return whether the labels copy an input that the model reads in order, and does not shift.

    Call this in a trial. It raises NotSure if no batch tells.
    """
    for batch in batches:
        if isinstance(batch, Tensor):  # the task itself makes inputs and labels of it
            return False
        _, labels = task.predict(model, batch)
        if labels.ndim != 2:
            return False
        if not count_targets(labels[:, 1:]):
            continue
        copies = [k for k, v in _inputs(task, batch, labels).items() if _match(labels, v)]
        if not copies:
            return False
        tokens = batch[copies[0]]
        # Rows of one repeated token equal themselves shifted too, and so tell nothing.
        if not _match(labels[:, :-1], tokens[:, 1:]):
            return _is_causal_and_unshifted(task, model, batch, copies[0], labels)
    cause = "the first batches have no labels that tell whether they are shifted already"
    raise NotSure("task.shift_labels", cause, _QUESTION, likeliest=False)


def can_skip_unlabelled(task: NextToken, model: nn.Module, batch: Any) -> bool:
    """Return whether the loss stays the same if only the labelled positions get logits."""
    if not hasattr(model, "get_output_embeddings"):
        return False
    try:
        skipping = task.loss_skipping_unlabelled(model, batch)
        usual = NextToken.loss(task, model, batch)
    except (RuntimeError, ValueError, AttributeError, IndexError):
        return False
    return math.isclose(skipping, usual, rel_tol=0.01)


def _is_causal_and_unshifted(
    task: NextToken, model: nn.Module, batch: Any, key: Any, labels: Tensor
) -> bool:
    """Change one token of the input, and see which output is the first to change.

    In a causal model that does not shift, it is the one at the same position.
    """
    row, position = (labels[:, 1:] != IGNORE_INDEX).nonzero()[0].tolist()
    # Where the row is long enough, leave a position before it, to see if that one changes.
    position = max(position, min(1, labels.shape[1] - 2))
    outputs = []
    for variant in (batch, _with_other_token(batch, key, row, position)):
        reseed("shift", device=labels.device)  # the same noise for both, if the model draws any
        logits, _ = task.predict(model, variant)
        outputs.append(logits[row].float())
    change = (outputs[0] - outputs[1]).abs().amax(1)
    has_changed = change > _NOTICEABLE_CHANGE * change.max()

    if not has_changed.any():
        cause = "the labels are a copy of an input, which the model's output does not yet depend on"
        raise NotSure("task.shift_labels", cause, _QUESTION, likeliest=True)
    if has_changed[:position].any():
        cause = (
            "the labels are a copy of an input that the model sees whole, so it can learn to copy"
        )
        raise NotSure("task.shift_labels", cause, _QUESTION, likeliest=False)
    return bool(has_changed[position])  # if only later ones changed, the model shifts by itself


def _inputs(task: NextToken, batch: Any, labels: Tensor) -> dict[Any, Tensor]:
    """Return the batch's items, other than its labels, that have the labels' shape."""
    items = batch_items(batch)
    labels_key = task.target_key if isinstance(batch, Mapping) else len(items) - 1
    inputs = {}
    for key, item in items.items():
        # A subclass's `predict` may take its labels from the only item.
        is_labels = key == labels_key and len(items) > 1
        if not is_labels and isinstance(item, Tensor) and item.shape == labels.shape:
            inputs[key] = item
    return inputs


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
