"""Make padded batches from tokenised rows of different lengths."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch

from harness.data.text.tokenizing import TokenizedRows

if TYPE_CHECKING:
    from harness.data.splits import Rows, Splits

_IGNORED_LABEL = -100  # cross_entropy's default `ignore_index`
_MIN_LENGTH = 2  # one input, and the token that it predicts


@dataclass(frozen=True)
class PaddedReader:
    """Reads the rows of a run's splits as batches that are padded on the right."""

    parts: Mapping[str, TokenizedRows]
    splits: Splits

    def read_batch(self, split: str, epoch: int, rows: Rows) -> dict[str, torch.Tensor]:
        """Return `input_ids` and `labels` for these rows of `split`, as long as the longest row."""
        selection = self.splits.selections[split]
        part = self.parts[selection.part]
        stored_rows = selection.rows[rows]
        starts = part.offsets[stored_rows]
        lengths = part.offsets[stored_rows + 1] - starts

        positions = np.arange(max(_MIN_LENGTH, lengths.max()))
        is_token = positions < lengths[:, None]
        token_indices = starts[:, None] + positions
        input_ids = np.zeros(is_token.shape, np.int64)
        input_ids[is_token] = part.tokens[token_indices[is_token]]

        is_learned = np.zeros(is_token.shape, bool)
        is_learned[is_token] = part.is_learned[token_indices[is_token]]
        labels = np.where(is_learned, input_ids, _IGNORED_LABEL)
        return {"input_ids": torch.from_numpy(input_ids), "labels": torch.from_numpy(labels)}
