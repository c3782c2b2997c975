"""Keep the arrays of every split on the device, if they fit, and make batches from them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from harness.data.images.augment import Augment
from harness.data.images.labelled import Labelled, RowView
from harness.data.transfer import array_to_device, storage_device
from harness.system.tensors import to_device

if TYPE_CHECKING:
    from harness.data.splits import Rows


class _DeviceSplit(NamedTuple):
    inputs: Tensor
    input_rows: Rows | None
    """Which rows of `inputs` are the split's. None if all are."""
    targets: Tensor


class DeviceArrays:
    """The inputs and the targets of each split, as tensors on the device or the host."""

    def __init__(
        self, arrays: Mapping[str, Labelled], augment: Augment | None, device: torch.device
    ) -> None:
        self._augment = augment
        self._device = device

        # Two splits may be views of one array, which must count and be moved only once.
        arrays_by_id = {}
        for inputs, targets in arrays.values():
            for array in (_stored_array(inputs), targets):
                arrays_by_id[id(array)] = array
        self._storage = storage_device(arrays_by_id.values(), device)
        tensors = {
            key: array_to_device(array, self._storage) for key, array in arrays_by_id.items()
        }

        self._splits: dict[str, _DeviceSplit] = {}
        for split, (inputs, targets) in arrays.items():
            self._splits[split] = _DeviceSplit(
                inputs=tensors[id(_stored_array(inputs))],
                input_rows=inputs.rows if isinstance(inputs, RowView) else None,
                targets=tensors[id(targets)],
            )

    def fetch(self, split: str, epoch: int, rows: Rows) -> tuple[Tensor, Tensor]:
        """Return the inputs, ready for the model, and the targets of these rows of `split`."""
        stored = self._splits[split]
        index = array_to_device(rows, self._storage)
        if stored.input_rows is None:
            input_index = index
        else:
            input_index = array_to_device(stored.input_rows[rows], self._storage)
        inputs = to_device(stored.inputs.index_select(0, input_index), self._device)
        targets = to_device(stored.targets.index_select(0, index), self._device)
        if self._augment is not None:
            inputs = self._augment(split, epoch, rows, inputs)
        return inputs, targets


def _stored_array(inputs: NDArray[Any] | RowView) -> NDArray[Any]:
    return inputs.array if isinstance(inputs, RowView) else inputs
