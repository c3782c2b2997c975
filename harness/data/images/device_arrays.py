"""Keep the arrays of every split on the device, and make batches from them there."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from harness.data.images.augment import Augment
from harness.data.images.labelled import Labelled, RowView
from harness.data.transfer import array_to_device

if TYPE_CHECKING:
    from harness.data.splits import Rows


class _DeviceSplit(NamedTuple):
    inputs: Tensor
    input_rows: Rows | None
    """Which rows of `inputs` are the split's. None if all are."""
    targets: Tensor


class DeviceArrays:
    """The inputs and the targets of each split, as tensors on the device."""

    def __init__(
        self, arrays: Mapping[str, Labelled], augment: Augment | None, device: torch.device
    ) -> None:
        self._augment = augment
        self._device = device
        self._splits: dict[str, _DeviceSplit] = {}
        # Two splits may be views of one array, which must go to the device only once.
        tensors_by_id: dict[int, Tensor] = {}
        for split, (inputs, targets) in arrays.items():
            input_rows = None
            if isinstance(inputs, RowView):
                input_rows = inputs.rows
                inputs = inputs.array
            if id(inputs) not in tensors_by_id:
                tensors_by_id[id(inputs)] = array_to_device(inputs, device)
            self._splits[split] = _DeviceSplit(
                tensors_by_id[id(inputs)], input_rows, array_to_device(targets, device)
            )

    def fetch(self, split: str, epoch: int, rows: Rows) -> tuple[Tensor, Tensor]:
        """Return the inputs, ready for the model, and the targets of these rows of `split`."""
        stored = self._splits[split]
        index = array_to_device(rows, self._device)
        if stored.input_rows is None:
            input_index = index
        else:
            input_index = array_to_device(stored.input_rows[rows], self._device)
        inputs = stored.inputs.index_select(0, input_index)
        targets = stored.targets.index_select(0, index)
        if self._augment is not None:
            inputs = self._augment(split, epoch, rows, inputs)
        return inputs, targets
