"""Class indices, some of which are padding."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional as F

IGNORED = -100
"""torch's and Hugging Face's mark for a position with no target."""


def counted(target: Tensor, weight: Tensor | None = None, ignored: int = IGNORED) -> Tensor:
    """What cross-entropy divides by: the real targets, or the sum of their classes' weights."""
    real = target.long() != ignored
    return real.count_nonzero() if weight is None else (weight[target.long() * real] * real).sum()


def shifted(labels: Tensor, ignored: int = IGNORED) -> Tensor:
    """At each position, the label of the next one."""
    return F.pad(labels[..., 1:].long(), (0, 1), value=ignored)
