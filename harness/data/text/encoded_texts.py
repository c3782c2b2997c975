"""Tokenise a table's texts for an encoder, and make padded batches of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence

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
            batch[name] = pad_sequence(tensors, True, paddings.get(name, 0))
            if name == "input_ids":
                batch["attention_mask"] = pad_sequence(list(map(torch.ones_like, tensors)), True)
        if "labels" not in batch:
            batch["labels"] = torch.from_numpy(part.labels[stored_rows])
        return batch
