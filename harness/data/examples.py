"""Read batches from map-style datasets, with random transforms that repeat."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.data.feeds import Rows
from harness.data.fingerprint import content_checksum, rounded
from harness.data.source import checksum
from harness.engine.randomness import reseed
from harness.system.nested import map_nested
from harness.system.tensors import to_device

_PROBES = 16


@dataclass(frozen=True)
class Examples:
    parts: Mapping[str, tuple[Any, Rows]]
    collate: Callable[[list[Any]], Any]
    seed: int

    def __call__(self, split: str, epoch: int, rows: Rows) -> Any:
        return self.collate([self.one(split, epoch, row) for row in rows.tolist()])

    def one(self, split: str, epoch: int, row: int) -> Any:
        """Seeded by example, so neither the worker count nor a resume changes its transform."""
        dataset, indices = self.parts[split]
        reseed(self.seed, split, epoch, row)
        return dataset[int(indices[row])]


def describe_examples(examples: Examples) -> dict[str, Any]:
    """Checksums of the sizes and a few examples of each split, and one input's shape."""
    seen, sums, shape, training = [], [], None, None
    for split, (_, indices) in examples.parts.items():
        seen.append(np.array([len(indices)]))
        for row in np.unique(np.linspace(0, len(indices) - 1, _PROBES).astype(int)).tolist():
            example = examples.one(split, 0, row)
            seen += list(_arrays(example))
            sums.append(content_checksum([example]))
            if shape is None and isinstance(example, tuple | list) and hasattr(example[0], "shape"):
                shape = tuple(example[0].shape)
        if split == "train":
            training = content_checksum(sums)
    return {
        "fingerprint": checksum(*seen),
        "examples_checksum": content_checksum(sums),
        "training_checksum": training,
        "input_shape": shape,
    }


def _arrays(value: Any) -> Iterator[Any]:
    """What format 1 looked at. Its runs are checked by it, so it must not change."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list):
        for item in value:
            yield from _arrays(item)
    elif isinstance(value, np.ndarray) and value.dtype.kind not in "biuf":
        return
    elif isinstance(value, Tensor | np.ndarray | np.number | int | float):
        tensor = torch.as_tensor(value if isinstance(value, Tensor) else np.array(value, float))
        if tensor.layout == torch.strided:
            yield rounded(tensor)


def moved(batch: Any, device: torch.device) -> Any:
    """A tensor, or any nesting of lists, tuples, dicts and dataclasses, on the device."""
    if device.type == "cpu":
        return batch
    return map_nested(
        batch,
        lambda part: to_device(part, device) if isinstance(part, Tensor) else part.to(device),
        lambda part: hasattr(part, "to"),
    )


def can_be_pinned(example: Any) -> bool:
    """Not if the dataset keeps its tensors on a device already."""
    found: list[Tensor] = []
    map_nested(example, found.append, torch.is_tensor)
    return all(tensor.is_cpu for tensor in found)
