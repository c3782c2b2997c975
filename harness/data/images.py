"""The keys of every image option, and the tuned path for images that fit in memory."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from harness.data.source import Source, Splits, checksum
from harness.errors import InputError, check_bool, check_float, check_int, check_list
from harness.store.schema import DataInfo

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

    from harness.data.augment import Augment
    from harness.data.feeds import MemoryFeed, Rows

    Labelled = tuple[Any, NDArray[Any]]

_STATISTICS_VALUES = 2**24


@dataclass(frozen=True)
class Picked:
    """Some rows of an array, without a copy of them."""

    stored: NDArray[Any]
    rows: Rows

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.stored.shape[1:])

    @property
    def dtype(self) -> Any:
        return self.stored.dtype

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return self.stored[self.rows[index]]


@dataclass(frozen=True, kw_only=True)
class Images(Source):
    """`mean` and `std` are on a scale of 0 to 1; null measures them on the training set."""

    crop_pad: int = 0
    flip: bool = False
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    channels_last: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "crop_pad", check_int("crop_pad", self.crop_pad, 0, 1024))
        check_bool("flip", self.flip)
        check_bool("channels_last", self.channels_last)
        for value in _listed("mean", self.mean):
            check_float("mean", value, 0, 1)
        for value in _listed("std", self.std):
            check_float("std", value, 1e-6, 1)

    def in_memory(
        self,
        splits: Splits,
        chosen: Mapping[str, Labelled],
        seed: int,
        device: torch.device,
        **info: Any,
    ) -> MemoryFeed:
        """A feed from each split's inputs and targets. Inputs that are uint8 are NHWC images."""
        from harness.data.feeds import MemoryFeed, on_device

        whole = {s: x.stored if isinstance(x, Picked) else x for s, (x, _) in chosen.items()}
        placed = {
            key: on_device(x, device) for key, x in {id(x): x for x in whole.values()}.items()
        }
        labels = {split: on_device(y, device) for split, (_, y) in chosen.items()}
        inputs = chosen["train"][0]
        info["fingerprint"] = fingerprint(chosen)
        info["training_checksum"] = checksum(*chosen["train"])
        if info.get("targets", "classes") == "classes":
            info["class_counts"] = class_counts(chosen["train"][1], info["num_classes"])
        augment, described = None, DataInfo(input_shape=inputs.shape[1:], **splits.info, **info)
        if inputs.dtype == "uint8":
            sample = inputs[statistics_rows(inputs.shape)]
            augment, described = self.prepare(sample, splits, seed, device, **info)

        def fetch(split: str, epoch: int, rows: Rows) -> tuple[torch.Tensor, torch.Tensor]:
            own, index = chosen[split][0], on_device(rows, device)
            places = on_device(own.rows[rows], device) if isinstance(own, Picked) else index
            x = placed[id(whole[split])].index_select(0, places)
            y = labels[split].index_select(0, index)
            return augment(split, epoch, rows, x) if augment else x, y

        return MemoryFeed(
            info=described, sizes=splits.sizes, batch_size=self.batch_size, seed=seed, fetch=fetch
        )

    def choose(self, stored: Mapping[str, Labelled]) -> tuple[Splits, dict[str, Labelled]]:
        splits = self.split({part: len(x) for part, (x, _) in stored.items()})
        chosen: dict[str, Labelled] = {}
        for split, (part, rows) in splits.parts.items():
            x, y = stored[part]
            used = sum(len(own) for name, own in splits.parts.values() if name == part)
            if len(rows) < len(x):  # of a small share, only a copy need stay in memory
                x, y = Picked(x, rows) if 2 * used > len(x) else x[rows], y[rows]
            chosen[split] = (x, y)
        return splits, chosen

    def prepare(
        self, sample: NDArray[Any], splits: Splits, seed: int, device: torch.device, **info: Any
    ) -> tuple[Augment, DataInfo]:
        """The augmentation for images like `sample`, and the description of its output."""
        import numpy as np

        from harness.data.augment import Augment

        _, height, width, channels = sample.shape
        mean, std = _listed("mean", self.mean), _listed("std", self.std)
        if not (mean and std):
            counts = np.stack(
                [np.bincount(sample[..., c].ravel(), minlength=256) for c in range(channels)]
            )
            shares, levels = counts / counts.sum(1, keepdims=True), np.arange(256) / 255
            centre = (shares * levels).sum(1)
            spread = np.sqrt((shares * (levels - centre[:, None]) ** 2).sum(1))
            mean = mean or centre.round(4).tolist()
            std = std or [value or 1.0 for value in spread.round(4).tolist()]
        if channels == 1:  # a colour recipe on grey images: they are repeated in each channel
            channels = max(len(mean), len(std))
        for key, values in (("mean", mean), ("std", std)):
            if len(values) not in (1, channels):
                raise InputError(key, f"has {len(values)} values for images of {channels} channels")
        mean, std = (tuple(map(float, v)) * (channels // len(v)) for v in (mean, std))
        augment = Augment(
            crop_pad=self.crop_pad,
            flip=self.flip,
            mean=mean,
            std=std,
            channels_last=self.channels_last,
            seed=seed,
            examples=splits.sizes["train"],
            device=device,
        )
        return augment, DataInfo(
            input_shape=(channels, height, width),
            channels_last=self.channels_last,
            mean=mean,
            std=std,
            **{"targets": "classes", **splits.info, **info},
        )


def fingerprint(chosen: Mapping[str, Labelled]) -> str:
    return checksum(*(array for pair in chosen.values() for array in pair))


def class_counts(labels: NDArray[Any], classes: int) -> tuple[int, ...]:
    import numpy as np

    return tuple(np.bincount(labels, minlength=classes).tolist())


def statistics_rows(shape: Sequence[int]) -> list[int]:
    """The evenly spaced images, of a training set of this shape, that mean and std are taken on."""
    return list(range(0, shape[0], math.ceil(math.prod(shape) / _STATISTICS_VALUES)))


def _listed(key: str, value: float | Sequence[float] | None) -> Sequence[float]:
    if value is None:
        return ()
    return check_list(key, value) if isinstance(value, list | tuple) else (value,)  # type: ignore[return-value]
