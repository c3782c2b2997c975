"""The record of what was found out about the user's model and loss.

It is worked out once, as a run begins, and is stored in each checkpoint. A resume, a branch and an
evaluation take it from there, so that they treat the model and the loss as the run did.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

COUNTS = ("examples", "targets")
"""What `task.count` may be."""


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

    None stands for a fact that this run does not need, or that has not been worked out yet.
    """

    # Of the loss.
    count: str | None = None
    """What the loss of one of our tasks is a mean over: the batch's `examples`, or its real
    `targets`."""
    shift_labels: bool | None = None
    """Whether a language model's labels are its input tokens, so that the loss must shift them."""
    skip_unlabelled: bool = False
    """Whether a language model's output layer may skip the positions that have no label."""
    auxiliary_loss: bool = False
    """Whether a language model adds terms of its own, such as a router's loss, to its loss."""
    target_source: TargetSource | None = None
    """For a model that computes its own loss: where its targets come from."""

    # Of the model.
    pack_rows: bool = False
    """Whether a language model keeps apart rows that share a line, and so needs no padding."""
    eval_modules: tuple[str, ...] = ()
    """The outermost modules that their owner left in eval mode, and that train in it."""
    head: tuple[str, ...] | None = None
    """The names of the head's parameters."""
    layers: tuple[tuple[str, ...], ...] | None = None
    """The names of each layer's parameters, from the input to the head."""
    repeatable: bool | None = None
    """Whether the first batch gives the same loss twice. If not, no resume can be exact."""

    # These follow from the settings and the data, and are not stored.
    class_weights: Tensor | None = None
    """The weights that `task.class_weights` gives to this data's classes."""
    data_is_tokens: bool = False
    """Whether the data is one of our own token formats."""
    max_tokens: int = 0
    """The most tokens that a row of such data may have."""
    target_scale: float | None = None
    """The factor that brings an error back to the units of targets that the data has scaled."""

    def summary(self) -> dict[str, Any]:
        """Return the facts that a user may want to look up, as result.json holds them."""
        return {
            "count": self.count,
            "shift_labels": self.shift_labels,
            "eval_modules": list(self.eval_modules),
            "head": self.head and list(self.head),
            "repeatable": self.repeatable,
        }

    def stored(self) -> dict[str, Any]:
        """Return the record as a checkpoint holds it."""
        source = self.target_source
        return {
            **self.summary(),
            "skip_unlabelled": self.skip_unlabelled,
            "pack_rows": self.pack_rows,
            "auxiliary_loss": self.auxiliary_loss,
            "layers": self.layers and [list(layer) for layer in self.layers],
            "target_source": source
            and {
                "key": source.key,
                "shifted": source.shifted,
                "pad": source.pad,
                "ignore_index": source.ignore_index,
                "class_weights": source.class_weights,
            },
        }
