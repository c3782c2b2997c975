"""Get what a Hugging Face language model adds to its cross-entropy, such as a router's loss.

Such a model computes its loss only if it is given labels, as its `loss_function` plus its other
terms. So it is given labels and a `loss_function` that is zero, and what it returns is the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from harness.tasks.targets import IGNORE_INDEX


def transformers_model(model: nn.Module) -> Any:
    """Return the model of transformers that `model` is or wraps, or None if there is none."""
    base_model = getattr(model, "get_base_model", None)  # peft's
    inner = base_model() if base_model else getattr(model, "_orig_mod", model)
    return inner if isinstance(getattr(type(inner), "loss_function", None), property) else None


def zero_loss(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Stand in for a model's cross-entropy."""
    return logits.new_zeros((), dtype=torch.float32)


@contextmanager
def outputs_with_auxiliary_loss(
    model: nn.Module,
    attention_mask: Tensor | None = None,
    loss_function: Callable[..., Tensor] = zero_loss,
) -> Iterator[list[Any]]:
    """Yield a list that gets the output of each call of `model`, with those terms as its `loss`.

    A call that has no attention mask is given `attention_mask`.
    """
    outputs: list[Any] = []

    def add_labels(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        added = {"labels": args[0] if args else kwargs["input_ids"]}
        if attention_mask is not None:
            added["attention_mask"] = attention_mask
        return args, added | kwargs

    def keep_output(module: nn.Module, args: Any, output: Any) -> None:
        outputs.append(output)

    inner = transformers_model(model)
    # transformers keeps a function that was set in this attribute, and otherwise looks one up.
    users_function = vars(inner).get("_loss_function")
    inner.loss_function = loss_function
    try:
        with (
            model.register_forward_pre_hook(add_labels, with_kwargs=True),
            model.register_forward_hook(keep_output),
        ):
            yield outputs
    finally:
        del inner._loss_function
        if users_function:
            inner.loss_function = users_function


def mask_of_right_padding(labels: Tensor) -> Tensor:
    """Return the attention mask of rows that each end with a label, and are padded after it.

    A row with no label was cut short in its prompt, so it has no padding.
    """
    labels_to_come = (labels != IGNORE_INDEX).flip(1).cumsum(1).flip(1)
    has_no_label = labels_to_come[:, :1] == 0
    return ((labels_to_come > 0) | has_no_label).long()
