"""The record of what was found out about the user's model and loss."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class TargetSource:
    """Says how a model that computes its own loss gets its cross-entropy's targets from a batch."""

    key: Any
    """The key or index of the labels in a batch."""
    shifted: bool
    """Whether the first label of each row is never a target, as in a causal language model."""
    pad: int | None
    """A label that the model masks by itself."""
    ignore_index: int
    class_weights: Tensor | None


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What `harness.checks` has found out before training. The rest of the package only reads it.

    The defaults describe a task that has not been looked into.
    """

    counts_targets: bool = True
    """Whether a supervised task's loss is a mean over the batch's real targets. If it is not, the
    batch's examples are counted."""
    class_weights: Tensor | None = None
    """The weights that `task.class_weights` gives to this data's classes."""
    data_is_tokens: bool = False
    """Whether the data is one of our own token formats, whose batches have a known layout."""
    shift_labels: bool = False
    """Whether a language model's labels are its input tokens, so that the loss must shift them."""
    skip_unlabelled: bool = False
    """Whether a language model's output layer may skip the positions that have no label."""
    target_source: TargetSource | None = None
    """For a model that computes its own loss: where its targets come from, if that is known."""
    eval_modules: tuple[str, ...] = ()
    """The outermost modules that their owner left in eval mode, and that train in it."""
