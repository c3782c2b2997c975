"""The data source for image files, in a folder for each class."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.data.cache import decode_once
from harness.data.images.class_folders import Listing, list_images
from harness.data.images.decoding import SplitDecoder, decode_image
from harness.data.images.labelled import Labelled, splits_fingerprint
from harness.data.images.source import ImageSource
from harness.data.seen_rows import content_key, key_array
from harness.data.source import MAX_WORKERS
from harness.data.splits import Splits, check_one_validation_set
from harness.engine.feed import Feed
from harness.errors import InputError, check_float, check_int
from harness.store.schema import DataInfo

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

    from harness.data.seen_rows import Keys
    from harness.data.splits import Rows

_MAX_IMAGE_SIZE = 16384
_BYTES_PER_GB = 2**30
_SAMPLED_FILES = 16
_BYTES_IN_A_KEY = 2**14


@dataclass(frozen=True, kw_only=True)
class ImageFolder(ImageSource):
    """Image files, in a folder for each class.

    The class folders lie in `path` itself, or in its `train/`, `val/` and `test/`. `val_path` names
    another folder of classes to validate on. Images are read as RGB, and `image_size` scales and
    crops them to a square. They are kept in memory if they decode to at most `memory_gb`, and are
    otherwise read as they are needed, by `workers` processes.

    >>> data = ImageFolder(path="photos", image_size=64)
    """

    path: str | Path | None = None
    val_path: str | Path | None = None
    image_size: int | None = None
    memory_gb: float = 4
    workers: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_float("memory_gb", self.memory_gb)
        check_one_validation_set(self.val_fraction, self.val_path)
        self._set_field("workers", check_int("workers", self.workers, 0, MAX_WORKERS))
        if self.image_size is not None:
            image_size = check_int("image_size", self.image_size, 1, _MAX_IMAGE_SIZE)
            self._set_field("image_size", image_size)

    def holds_out_by_default(self) -> bool:
        """Return whether there is no folder to validate on."""
        return "val" not in self._listing.files

    def stored_size(self) -> int:
        """Return the number of training images, without decoding any."""
        return len(self._listing.files["train"])

    def load(self, seed: int, device: torch.device, scratch: Path | None = None) -> Feed:
        """Return a feed that keeps the images on the device if they fit, or else streams them."""
        import numpy as np

        stored_files = self._listing.files
        splits = self.split({part: len(files) for part, files in stored_files.items()}, self._keys)
        paths = {}
        labels = {}
        for split, (part, rows) in splits.selections.items():
            files = [stored_files[part][row] for row in rows]
            paths[split] = [file.path for file in files]
            labels[split] = np.array([file.label for file in files])

        shape = decode_image(paths["train"][0], self.image_size).shape
        decoder = SplitDecoder(paths, self.image_size, shape)
        decoded_bytes = sum(splits.sizes.values()) * np.prod(shape)
        if decoded_bytes <= self.memory_gb * _BYTES_PER_GB:
            return self._load_into_memory(splits, decoder, labels, seed, device, scratch)
        return self._load_streamed(splits, decoder, labels, seed, device)

    @cached_property
    def _listing(self) -> Listing:
        validation_folders = {"val": self.val_path} if self.val_path else {}
        return list_images(self.path, validation_folders | self.extra_sets)

    def _keys(self, part: str, rows: Rows) -> Keys:
        """Return a hash of each image, by which a later run knows if it was trained on."""
        files = self._listing.files[part]
        return key_array(_file_key(Path(files[row].path)) for row in rows.tolist())

    def _load_into_memory(
        self,
        splits: Splits,
        decoder: SplitDecoder,
        labels: Mapping[str, NDArray[Any]],
        seed: int,
        device: torch.device,
        scratch: Path | None,
    ) -> Feed:
        modified_ns = []
        for paths in decoder.files.values():
            modified_ns += [Path(path).stat().st_mtime_ns for path in paths]
        images = decode_once(_decode_splits, scratch, decoder=decoder, modified_ns=modified_ns)
        arrays = {split: Labelled(images[split], labels[split]) for split in images}
        without_compositing = partial(_fingerprint_without_compositing, decoder, arrays)
        return self.build_memory_feed(
            splits,
            arrays,
            seed,
            device,
            num_classes=len(self._listing.classes),
            classes=self._listing.classes,
            resized_to=self.image_size,
            fingerprints_without={"compositing": without_compositing},
        )

    def _load_streamed(
        self,
        splits: Splits,
        decoder: SplitDecoder,
        labels: Mapping[str, NDArray[Any]],
        seed: int,
        device: torch.device,
    ) -> Feed:
        from harness.data.feeds import WorkerFeed
        from harness.data.images.statistics import statistics_rows
        from harness.data.transfer import array_to_device

        info = self._describe_streamed(splits, decoder.files, labels)
        train_size = splits.sizes["train"]
        sample_rows = statistics_rows((train_size, *decoder.shape))
        if self.mean is None or self.std is None:
            sample = decoder.decode("train", sample_rows)
        else:  # there is nothing to measure, and one image gives the shape
            sample = decoder.decode("train", sample_rows[:1])
        augment = self.build_augment(sample, train_size, seed, device)

        def to_device_batch(split: str, epoch: int, rows: Rows, images: torch.Tensor) -> Any:
            images = images.to(device, non_blocking=device.type == "cuda")
            return augment(split, epoch, rows, images), array_to_device(labels[split][rows], device)

        def without_compositing() -> str | None:
            # This fingerprint does not see pixels, so it is the same either way. A sample of the
            # images tells whether compositing changes anything.
            return info.fingerprint if _compositing_changes(decoder, sample_rows) else None

        return WorkerFeed(
            info=augment.describe_output(info),
            sizes=splits.sizes,
            batch_size=self.batch_size,
            seed=seed,
            read=decoder.read_batch,
            finish=to_device_batch,
            workers=self.workers,
            pin_memory=device.type == "cuda",
            fingerprints_without={"compositing": without_compositing},
        )

    def _describe_streamed(
        self,
        splits: Splits,
        paths: Mapping[str, Sequence[str]],
        labels: Mapping[str, NDArray[Any]],
    ) -> DataInfo:
        from harness.data.images.statistics import count_classes

        classes = self._listing.classes
        return DataInfo(
            fingerprint=_listing_checksum(paths, labels),
            training_checksum=_sampled_checksum(paths["train"], labels["train"]),
            num_classes=len(classes),
            targets="classes",
            validated_on=splits.validated_on,
            has_test=splits.has_test,
            classes=classes,
            resized_to=self.image_size,
            class_counts=count_classes(labels["train"], len(classes)),
            seen_rows=splits.seen_rows,
        )


def _file_key(file: Path) -> int:
    """Hash a file's size and its middle bytes, since reading all of it could be slow."""
    try:
        size = file.stat().st_size
        with file.open("rb", buffering=0) as stream:
            stream.seek(max(0, size - _BYTES_IN_A_KEY) // 2)
            return content_key(b"%d " % size + stream.read(_BYTES_IN_A_KEY))
    except OSError as error:
        raise InputError("path", f"{file}: {error.strerror}") from error


def _decode_splits(
    decoder: SplitDecoder, modified_ns: Sequence[int] = ()
) -> dict[str, NDArray[Any]]:
    """Decode every image of every split. `modified_ns` only tells cached copies apart."""
    images = {}
    for split, paths in decoder.files.items():
        images[split] = decoder.decode(split, range(len(paths)))
    return images


def _fingerprint_without_compositing(
    decoder: SplitDecoder, arrays: Mapping[str, Labelled]
) -> str | None:
    """Return the fingerprint of `arrays` with transparency dropped, or None if it is the same.

    Compositing lays transparent images on a background. A checkpoint in an older format may hold
    the fingerprint without it, and this shows that its files are still the same.
    """
    images = _decode_splits(replace(decoder, composite=False))
    uncomposited = {split: Labelled(images[split], arrays[split].targets) for split in arrays}
    fingerprint = splits_fingerprint(uncomposited)
    return None if fingerprint == splits_fingerprint(arrays) else fingerprint


def _compositing_changes(decoder: SplitDecoder, rows: Sequence[int]) -> bool:
    """Return whether any of these training images looks different with transparency dropped."""
    import numpy as np

    uncomposited = replace(decoder, composite=False).decode("train", rows)
    return not np.array_equal(uncomposited, decoder.decode("train", rows))


def _listing_checksum(
    paths: Mapping[str, Sequence[str]], labels: Mapping[str, NDArray[Any]]
) -> str:
    """Return a checksum of the name, size and label of every file, for too many files to read.

    Checkpoints store this and `_sampled_checksum`, so they must never change for the same files.
    """
    entries = []
    for split in paths:
        for path, label in zip(paths[split], labels[split].tolist(), strict=True):
            file = Path(path)
            entries.append((file.name, file.stat().st_size, label))
    return hashlib.sha256(ascii(entries).encode()).hexdigest()[:16]


def _sampled_checksum(paths: Sequence[str], labels: NDArray[Any]) -> str:
    """Return a checksum of the bytes of a few evenly spaced files, and of all the labels."""
    digest = hashlib.sha256()
    stride = 1 + len(paths) // _SAMPLED_FILES
    for path in paths[::stride]:
        digest.update(Path(path).read_bytes())
    digest.update(str(labels.tolist()).encode("ascii"))
    return digest.hexdigest()[:16]
