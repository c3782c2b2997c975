"""Make padded batches from tokenised rows of different lengths."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch

from harness.data.text.tokenizing import TokenizedRows

if TYPE_CHECKING:
    from harness.data.splits import Rows, Splits

_IGNORED_LABEL = -100  # cross_entropy's default `ignore_index`
_MIN_LENGTH = 2  # one input, and the token that it predicts
_SHORTEST_ROUNDED_LENGTH = 16


def rounded_length(length: int, limit: int) -> int:
    """Round a length up to one of 16, 24, 32, 48, 64, 96 and so on, but not beyond `limit`.

    A compiled model records a CUDA graph for each shape of batch that it meets.
    """
    length = max(length, _SHORTEST_ROUNDED_LENGTH)
    power_of_two = 1 << (length - 1).bit_length()
    halfway = power_of_two * 3 // 4
    return min(halfway if length <= halfway else power_of_two, limit)


@dataclass(frozen=True)
class PaddedReader:
    """Reads the rows of a run's splits as batches that are padded on the right."""

    parts: Mapping[str, TokenizedRows]
    splits: Splits
    rounds_lengths: bool = False
    """Whether training batches are padded further, to one of a few lengths."""

    @cached_property
    def _longest_training_row(self) -> int:
        part, rows = self.splits.selections["train"]
        return int(np.diff(self.parts[part].offsets)[rows].max())

    def read_batch(self, split: str, epoch: int, rows: Rows) -> dict[str, torch.Tensor]:
        """Return `input_ids` and `labels` for these rows of `split`."""
        selection = self.splits.selections[split]
        part = self.parts[selection.part]
        stored_rows = selection.rows[rows]
        starts = part.offsets[stored_rows]
        lengths = part.offsets[stored_rows + 1] - starts

        length = int(lengths.max())
        if self.rounds_lengths and split == "train":
            length = rounded_length(length, self._longest_training_row)
        positions = np.arange(max(_MIN_LENGTH, length))
        is_token = positions < lengths[:, None]
        token_indices = starts[:, None] + positions
        input_ids = np.zeros(is_token.shape, np.int64)
        input_ids[is_token] = part.tokens[token_indices[is_token]]

        is_learned = np.zeros(is_token.shape, bool)
        is_learned[is_token] = part.is_learned[token_indices[is_token]]
        labels = np.where(is_learned, input_ids, _IGNORED_LABEL)
        return {"input_ids": torch.from_numpy(input_ids), "labels": torch.from_numpy(labels)}
