"""Read examples from the user's map-style datasets, with random transforms that repeat."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from harness.data.array_checksum import array_checksum
from harness.data.example_checksums import content_checksum, example_key, numeric_arrays
from harness.data.seen_rows import key_array
from harness.engine.randomness import reseed
from harness.store.schema import DataInfo

if TYPE_CHECKING:
    from harness.data.seen_rows import Keys
    from harness.data.splits import Rows, Splits

_SAMPLED_EXAMPLES = 16


@dataclass(frozen=True)
class ExampleReader:
    """Reads the examples of a run's splits from the datasets that they are drawn from."""

    datasets: Mapping[str, Any]
    """By the name of the stored part."""
    splits: Splits
    collate: Callable[[list[Any]], Any]
    seed: int
    other_collates: Mapping[str, Callable[[list[Any]], Any]] = field(default_factory=dict)
    """For each split that does not go through `collate`, the function that it goes through."""

    def read_batch(self, split: str, epoch: int, rows: Rows) -> Any:
        """Return the examples at these rows of `split`, collated."""
        collate = self.other_collates.get(split, self.collate)
        return collate([self.read_example(split, epoch, row) for row in rows.tolist()])

    def read_example(self, split: str, epoch: int, row: int) -> Any:
        """Return the example at this row of `split`.

        Each example has a seed of its own, so that neither the number of workers nor a resume
        changes its random transforms.
        """
        part, stored_rows = self.splits.selections[split]
        reseed(self.seed, split, epoch, row)
        return self.datasets[part][int(stored_rows[row])]


def example_keys(datasets: Mapping[str, Any], part: str, rows: Rows) -> Keys:
    """Return the key of each of these rows of a stored part."""
    keys = []
    for row in rows.tolist():
        reseed("key")  # the same random transforms wherever the example lies, and in every run
        keys.append(example_key(datasets[part][row]))
    return key_array(keys)


def describe_examples(reader: ExampleReader) -> DataInfo:
    """Return what a few evenly spaced examples of each split tell about the data.

    That is its checksums, and the shape of an input. Reading every example could take hours.
    """
    fingerprinted = []
    example_checksums = []
    training_checksum = None
    input_shape = None
    for split, size in reader.splits.sizes.items():
        fingerprinted.append(np.array([size]))
        sampled_rows = np.unique(np.linspace(0, size - 1, _SAMPLED_EXAMPLES).astype(int))
        for row in sampled_rows.tolist():
            example = reader.read_example(split, 0, row)
            fingerprinted.extend(numeric_arrays(example))
            example_checksums.append(content_checksum([example]))
            if input_shape is None:
                input_shape = _input_shape(example)
        if split == "train":  # it comes first, so the list holds no other split's checksums yet
            training_checksum = content_checksum(example_checksums)
    return DataInfo(
        fingerprint=array_checksum(*fingerprinted),
        examples_checksum=content_checksum(example_checksums),
        training_checksum=training_checksum,
        input_shape=input_shape,
        validated_on=reader.splits.validated_on,
        has_test=reader.splits.has_test,
        seen_rows=reader.splits.seen_rows,
    )


def _input_shape(example: Any) -> tuple[int, ...] | None:
    """Return the shape of the input, if the example has the form (input, target, ...)."""
    if isinstance(example, tuple | list) and hasattr(example[0], "shape"):
        return tuple(example[0].shape)
    return None
