"""Call the user's model before training, and leave no trace of it."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from harness.checks.model_attributes import preserve_attributes
from harness.engine.train_state import TrainState
from harness.errors import FullKeyError, describe_error

_LONGEST_QUOTE = 300


@contextmanager
def trial(state: TrainState) -> Iterator[None]:
    """Make calls that are no part of the run: in eval mode, with no gradients and no warnings.

    Afterwards the model and the task are as they were. That includes the trainable weights, since
    a layer may initialise itself from the first batch that it sees.
    """
    trainable = [parameter for parameter in state.model.parameters() if parameter.requires_grad]
    with (
        as_model_error(),
        warnings.catch_warnings(action="ignore"),
        state.task_state.preserve(),
        preserve_attributes(state.model),
        state.eval_mode(state.model, also_restore=trainable),
        state.task_in_eval_mode(),
        torch.no_grad(),
    ):
        yield


@contextmanager
def as_model_error() -> Iterator[None]:
    """Report torch's errors, such as a wrong shape, as a model that doesn't fit the data."""
    try:
        yield
    except RuntimeError as error:
        message = describe_error(error)
        if "DTensor" in str(error):
            cause = (
                "can't be used with a loss that reaches the weights other than by calling the "
                f"model, or a model that reaches past a block's call. {message[:_LONGEST_QUOTE]}"
            )
            raise FullKeyError("trainer.shard", cause) from error
        raise FullKeyError("model", f"fails on a batch of this data. {message}") from error
