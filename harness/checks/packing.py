"""Find out whether a language model keeps apart the rows that are packed into one line."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_ROW_LENGTH = 6
_LEAKED_SHARE = 0.1
"""Rounding may move the outputs by this share of what seeing another row does."""
_ROUNDING = 1e-3
_ROUNDING_IN_HALF_PRECISION = 5e-2


def keeps_packed_rows_apart(model: Any, tokens: Tensor, max_width: int) -> bool:
    """Return whether rows give the same logits two to a line as alone. Call this in a trial.

    They don't in a model with a recurrent state or a convolution, or one that ignores its
    `position_ids`. `tokens` are some that the model knows.
    """
    length = min(_ROW_LENGTH, max_width // 2)
    known = tokens.cpu().unique()
    scattered = torch.arange(4 * length) * 7 % len(known)  # so that the four rows differ
    rows = known[scattered].view(4, length).to(tokens.device)
    lines = rows.view(2, 2 * length)
    positions = torch.arange(length, device=tokens.device).repeat(2, 2)
    try:
        alone = model(input_ids=rows, use_cache=False).logits
        joined = model(input_ids=lines, use_cache=False).logits
        packed = model(input_ids=lines, position_ids=positions, use_cache=False).logits
    except Exception:  # it is then called as usual, and any real fault shows there
        return False
    gap = (packed.reshape(alone.shape) - alone).abs().max()
    gap_if_leaking = (joined.reshape(alone.shape) - alone).abs().max()
    is_half = alone.element_size() < 4 or any(p.element_size() < 4 for p in model.parameters())
    rounding = (_ROUNDING_IN_HALF_PRECISION if is_half else _ROUNDING) * alone.abs().max()
    return bool(gap < _LEAKED_SHARE * gap_if_leaking and gap <= rounding)
