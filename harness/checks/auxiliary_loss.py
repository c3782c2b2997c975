"""Find out whether a Hugging Face language model's own loss is more than its cross-entropy."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from harness.errors import FullKeyError
from harness.tasks import NextToken
from harness.tasks.auxiliary_loss import outputs_with_auxiliary_loss, zero_loss


def has_auxiliary_loss(task: NextToken, model: nn.Module, batch: Any) -> bool:
    """Return whether the model has a loss left when its cross-entropy is taken out.

    Call this in a trial, for a model of transformers.
    """
    cross_entropies = []

    def note_cross_entropy(*args: Any, **kwargs: Any) -> Tensor:
        cross_entropies.append(True)
        return zero_loss(*args, **kwargs)

    if isinstance(batch, Tensor):
        batch = (batch[:, :-1], batch[:, 1:])
    try:
        with outputs_with_auxiliary_loss(model, loss_function=note_cross_entropy) as outputs:
            task.predict(model, batch)
    except Exception:  # a model that can't take its input for labels has no loss of that kind
        return False

    if cross_entropies:
        return any(output.loss != 0 for output in outputs)
    if any(getattr(output, "aux_loss", None) is not None for output in outputs):
        cause = "next_token can't tell this model's auxiliary loss from the rest. Use task=own_loss"
        raise FullKeyError("task", cause)
    return False
