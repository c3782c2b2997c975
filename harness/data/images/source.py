"""The base class of the image sources, with their settings for augmentation and normalisation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from harness.data.source import Source
from harness.errors import InputError, check_bool, check_float, check_int, check_list
from harness.store.schema import DataInfo

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

    from harness.data.feeds import FingerprintsWithout, MemoryFeed
    from harness.data.images.augment import Augment
    from harness.data.images.labelled import Labelled
    from harness.data.splits import Splits

_MAX_CROP_PAD = 1024
_MIN_STD = 1e-6


@dataclass(frozen=True, kw_only=True)
class ImageSource(Source):
    """A source whose uint8 images are cropped, flipped and normalised on the device."""

    crop_pad: int = 0
    """The pixels of zeros to put around a training image, which is then cropped at random."""
    flip: bool = False
    """Whether to mirror half of the training images."""
    mean: float | Sequence[float] | None = None
    """One value, or one for each channel, from 0 to 1. None measures it on the training set."""
    std: float | Sequence[float] | None = None
    """Given as `mean` is."""
    channels_last: bool = True
    """Whether batches have torch's channels-last memory format, which on MPS they never do. Their
    shape is NCHW either way."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_field("crop_pad", check_int("crop_pad", self.crop_pad, 0, _MAX_CROP_PAD))
        check_bool("flip", self.flip)
        check_bool("channels_last", self.channels_last)
        for value in _as_sequence("mean", self.mean):
            check_float("mean", value, 0, 1)
        for value in _as_sequence("std", self.std):
            check_float("std", value, _MIN_STD, 1)

    def split_arrays(self, parts: Mapping[str, Labelled]) -> tuple[Splits, dict[str, Labelled]]:
        """Divide stored parts into the run's splits, and return those with the arrays of each."""
        from harness.data.images.labelled import select_splits

        sizes = {part: len(arrays.inputs) for part, arrays in parts.items()}
        splits = self.split(sizes, lambda part, rows: parts[part].row_keys(rows))
        return splits, select_splits(parts, splits)

    def build_memory_feed(
        self,
        splits: Splits,
        arrays: Mapping[str, Labelled],
        seed: int,
        device: torch.device,
        *,
        num_classes: int,
        targets: str = "classes",
        classes: tuple[str, ...] | None = None,
        resized_to: int | None = None,
        fingerprints_without: FingerprintsWithout | None = None,
    ) -> MemoryFeed:
        """Return a feed that draws on the `arrays` of each split, on the device if they fit.

        Inputs of uint8 are NHWC images, and are augmented and normalised. Any others are used as
        they are. For the keyword arguments, see `DataInfo` and `Feed`.
        """
        from harness.data.feeds import MemoryFeed
        from harness.data.images.device_arrays import DeviceArrays
        from harness.data.images.labelled import splits_fingerprint
        from harness.data.images.statistics import count_classes, statistics_rows

        train = arrays["train"]
        class_counts = count_classes(train.targets, num_classes) if targets == "classes" else None
        info = DataInfo(
            fingerprint=splits_fingerprint(arrays),
            training_checksum=train.checksum(),
            input_shape=train.inputs.shape[1:],
            num_classes=num_classes,
            targets=targets,
            validated_on=splits.validated_on,
            has_test=splits.has_test,
            classes=classes,
            resized_to=resized_to,
            class_counts=class_counts,
            seen_rows=splits.seen_rows,
        )
        augment = None
        if train.inputs.dtype == "uint8":
            sample = train.inputs[statistics_rows(train.inputs.shape)]
            augment = self.build_augment(sample, splits.sizes["train"], seed, device)
            info = augment.describe_output(info)
        return MemoryFeed(
            info=info,
            sizes=splits.sizes,
            batch_size=self.batch_size,
            seed=seed,
            fetch=DeviceArrays(arrays, augment, device).fetch,
            fingerprints_without=fingerprints_without or {},
        )

    def build_augment(
        self, sample: NDArray[Any], train_size: int, seed: int, device: torch.device
    ) -> Augment:
        """Return the augmentation for training images like those in `sample` (uint8 NHWC).

        If `mean` or `std` is None, it is measured on `sample`.
        """
        from harness.data.images.augment import Augment
        from harness.data.images.statistics import measure_mean_and_std

        mean = _as_sequence("mean", self.mean)
        std = _as_sequence("std", self.std)
        if not (mean and std):
            measured_mean, measured_std = measure_mean_and_std(sample)
            mean = mean or measured_mean
            std = std or measured_std

        _, height, width, channels = sample.shape
        if channels == 1:  # under a colour recipe, grey images are repeated in each channel
            channels = max(len(mean), len(std))
        return Augment(
            output_shape=(channels, height, width),
            crop_pad=self.crop_pad,
            flip=self.flip,
            mean=_per_channel("mean", mean, channels),
            std=_per_channel("std", std, channels),
            # On MPS, some versions of torch get batch norm's gradient wrong in channels-last:
            # github.com/pytorch/pytorch/issues/175189.
            channels_last=self.channels_last and device.type != "mps",
            seed=seed,
            train_size=train_size,
            device=device,
        )


def _as_sequence(key: str, value: Any) -> Sequence[float]:
    """Return the numbers in a setting that is None, one number or a list."""
    if value is None:
        return ()
    if isinstance(value, list | tuple):
        return check_list(key, value)
    return (value,)


def _per_channel(key: str, values: Sequence[float], channels: int) -> tuple[float, ...]:
    """Return one float for each channel, repeating a single value."""
    if len(values) == 1:
        return (float(values[0]),) * channels
    if len(values) != channels:
        raise InputError(key, f"has {len(values)} values for images of {channels} channels")
    return tuple(float(value) for value in values)
