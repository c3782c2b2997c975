"""Tokenise a table's texts for an encoder, and make padded batches of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

from harness.data.text.padding import rounded_length

if TYPE_CHECKING:
    from harness.data.splits import Rows, Splits

_IGNORED_LABEL = -100  # cross_entropy's default `ignore_index`


@dataclass(frozen=True)
class EncodedTexts:
    """The rows of one stored part."""

    sequences: dict[str, list[NDArray[np.int32]]]
    """Each row's `input_ids`, any `token_type_ids`, and its `labels` if they are a text."""
    labels: NDArray[Any]
    """Each row's class or number. It is empty if the labels are texts."""
    truncated_count: int

    def arrays(self) -> list[NDArray[Any]]:
        """Return all that decides the batches, for a checksum."""
        arrays = [self.labels]
        for rows in self.sequences.values():
            arrays += [np.concatenate(rows), np.array([len(ids) for ids in rows])]
        return arrays

    def largest_token(self) -> int:
        """Return the highest id in any row."""
        return max(int(np.concatenate(rows).max(initial=0)) for rows in self.sequences.values())


def encode_texts(
    columns: Sequence[list[str]], labels: Any, tokenizer: Any, max_length: int
) -> EncodedTexts:
    """Tokenise one or two columns, and `labels` too if it is a list of texts."""
    has_text_labels = isinstance(labels, list)
    sequences: dict[str, list[NDArray[np.int32]]] = {}
    truncated_count = 0
    for row, texts in enumerate(zip(*columns, strict=True)):
        arguments = dict(zip(("text", "text_pair"), texts, strict=False))
        if has_text_labels:
            arguments["text_target"] = labels[row]
        encoded = tokenizer(**arguments, return_attention_mask=False, verbose=False)
        if max(map(len, encoded.values())) > max_length:
            truncated_count += 1
            # The tokenizer does the cutting, so that the closing special tokens stay.
            encoded = tokenizer(
                **arguments, return_attention_mask=False, truncation=True, max_length=max_length
            )
        for name, ids in encoded.items():
            sequences.setdefault(name, []).append(np.array(ids, np.int32))
    return EncodedTexts(sequences, np.empty(0) if has_text_labels else labels, truncated_count)


@dataclass(frozen=True)
class TextBatches:
    """Reads the rows of a run's splits as batches that are padded on the right."""

    parts: Mapping[str, EncodedTexts]
    splits: Splits
    pad_token: int
    rounds_lengths: bool = False
    """Whether training batches are padded further, to one of a few lengths."""

    @cached_property
    def _longest_in_training(self) -> dict[str, int]:
        """The length of the longest of each of the sequences, over the training rows."""
        part, stored_rows = self.splits.selections["train"]
        longest = {}
        for name, sequences in self.parts[part].sequences.items():
            longest[name] = max(len(sequences[row]) for row in stored_rows.tolist())
        return longest

    def lengths(self, split: str) -> NDArray[np.int64]:
        """Return the number of input tokens in each row of a split."""
        part, stored_rows = self.splits.selections[split]
        input_ids = self.parts[part].sequences["input_ids"]
        return np.array([len(input_ids[row]) for row in stored_rows.tolist()])

    def read_batch(self, split: str, epoch: int, rows: Rows) -> dict[str, torch.Tensor]:
        """Return the model's arguments for these rows of `split`, with their `labels`."""
        selection = self.splits.selections[split]
        part = self.parts[selection.part]
        stored_rows = selection.rows[rows]
        paddings = {"input_ids": self.pad_token, "labels": _IGNORED_LABEL}
        batch = {}
        for name, sequences in part.sequences.items():
            tensors = [torch.from_numpy(sequences[row]).long() for row in stored_rows.tolist()]
            length = max(map(len, tensors))
            if self.rounds_lengths and split == "train":
                length = rounded_length(length, self._longest_in_training[name])
            batch[name] = _pad(tensors, length, paddings.get(name, 0))
            if name == "input_ids":
                batch["attention_mask"] = _pad(list(map(torch.ones_like, tensors)), length, 0)
        if "labels" not in batch:
            batch["labels"] = torch.from_numpy(part.labels[stored_rows])
        return batch


def _pad(rows: list[torch.Tensor], length: int, value: int) -> torch.Tensor:
    """Stack rows into one tensor of this length, filled with `value` on the right."""
    stacked = pad_sequence(rows, True, value)
    return torch.nn.functional.pad(stacked, (0, length - stacked.shape[1]), value=value)
