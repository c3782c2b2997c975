"""Inputs with their targets, as arrays, and the choice of a split's rows from them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from harness.data.array_checksum import array_checksum
from harness.data.seen_rows import content_key, key_array

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from harness.data.seen_rows import Keys
    from harness.data.splits import Rows, Splits


@dataclass(frozen=True)
class RowView:
    """Some rows of an array, which can be sliced and indexed like a copy of them."""

    array: NDArray[Any]
    rows: Rows

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that a copy would have."""
        return (len(self.rows), *self.array.shape[1:])

    @property
    def dtype(self) -> Any:
        """The type of the array's values."""
        return self.array.dtype

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return self.array[self.rows[index]]


class Labelled(NamedTuple):
    """The inputs and the targets of some examples, with one row for each example."""

    inputs: NDArray[Any] | RowView
    targets: NDArray[Any]

    @property
    def has_classes(self) -> bool:
        """Whether the targets are classes, and not values to regress on."""
        return self.targets.dtype.kind != "f"

    def checksum(self) -> str:
        """Return a checksum of the inputs and the targets."""
        return array_checksum(self.inputs, self.targets)

    def row_keys(self, rows: Rows) -> Keys:
        """Return the key of each of these rows, by its input and its target."""
        contents = (
            self.inputs[row].tobytes() + self.targets[row].tobytes() for row in rows.tolist()
        )
        return key_array(map(content_key, contents))


def select_splits(parts: Mapping[str, Labelled], splits: Splits) -> dict[str, Labelled]:
    """Return the arrays of each split, without holding two copies of most of a part's inputs."""
    rows_in_use: Counter[str] = Counter()
    for part, rows in splits.selections.values():
        rows_in_use[part] += len(rows)

    arrays = {}
    for split, (part, rows) in splits.selections.items():
        inputs, targets = parts[part]
        assert not isinstance(inputs, RowView)
        if len(rows) == len(inputs):
            arrays[split] = parts[part]
        elif 2 * rows_in_use[part] > len(inputs):
            arrays[split] = Labelled(RowView(inputs, rows), targets[rows])
        else:  # a small share is copied, so that the rest of the part need not stay in memory
            arrays[split] = Labelled(inputs[rows], targets[rows])
    return arrays


def splits_fingerprint(arrays: Mapping[str, Labelled]) -> str:
    """Return one checksum of the inputs and the targets of all splits."""
    in_order: list[Any] = []
    for inputs, targets in arrays.values():
        in_order += [inputs, targets]
    return array_checksum(*in_order)
