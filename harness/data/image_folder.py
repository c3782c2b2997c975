"""Image files, in a folder for each class."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.data.class_folders import Listing, listing
from harness.data.images import Images, class_counts, fingerprint, statistics_rows
from harness.data.pictures import decoded
from harness.data.source import held_out_share
from harness.engine.feed import Feed
from harness.errors import InputError, check_float, check_int

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

    from harness.data.feeds import Rows


@dataclass(frozen=True, kw_only=True)
class ImageFolder(Images):
    """Class folders: in `path` itself, or in its `train/`, `val/` and `test/`.

    Images are read as RGB, and streamed if past `memory_gb`.
    """

    path: str | Path | None = None
    val_path: str | Path | None = None
    image_size: int | None = None
    memory_gb: float = 4
    workers: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_float("memory_gb", self.memory_gb)
        held_out_share(self.val_fraction, self.val_path, 0)
        object.__setattr__(self, "workers", check_int("workers", self.workers, 0, 1024))
        if self.image_size is not None:
            object.__setattr__(
                self, "image_size", check_int("image_size", self.image_size, 1, 16384)
            )

    def stored_size(self) -> int:
        return len(self._listing[1]["train"])

    def load(self, seed: int, device: torch.device, scratch: Path | None = None) -> Feed:
        import numpy as np

        from harness.data.decoded import once
        from harness.data.feeds import WorkerFeed, on_device

        classes, listed = self._listing
        splits = self.split({part: len(files) for part, files in listed.items()})
        chosen = {s: [listed[part][i] for i in rows] for s, (part, rows) in splits.parts.items()}
        files = {split: [file for file, _ in pairs] for split, pairs in chosen.items()}
        labels = {split: np.array([label for _, label in pairs]) for split, pairs in chosen.items()}
        decoder = _Decoder(
            files, self.image_size, decoded(files["train"][0], self.image_size).shape
        )
        info = {"num_classes": len(classes), "classes": classes, "resized_to": self.image_size}

        if sum(splits.sizes.values()) * np.prod(decoder.shape) <= self.memory_gb * 2**30:
            stamps = [Path(file).stat().st_mtime_ns for own in files.values() for file in own]
            images = once(_decode_all, scratch, decoder, stamps)
            held = self.in_memory(
                splits, {s: (images[s], labels[s]) for s in files}, seed, device, **info
            )

            def without_compositing() -> str | None:
                before = _decode_all(replace(decoder, composite=False), stamps)
                own = fingerprint({s: (before[s], labels[s]) for s in files})
                return None if own == held.info.fingerprint else own

            held.fingerprints_without = {"compositing": without_compositing}
            return held

        # Too much to read through for a checksum: names and sizes stand in for the content.
        seen = [
            (Path(f).name, Path(f).stat().st_size, y) for own in chosen.values() for f, y in own
        ]
        sample = statistics_rows((len(files["train"]), *decoder.shape))
        measured = self.mean is None or self.std is None
        augment, described = self.prepare(
            decoder.decode("train", sample if measured else sample[:1]),
            splits,
            seed,
            device,
            fingerprint=hashlib.sha256(ascii(seen).encode()).hexdigest()[:16],
            training_checksum=_sampled_checksum(chosen["train"]),
            class_counts=class_counts(labels["train"], len(classes)),
            **info,
        )

        def finish(split: str, epoch: int, rows: Rows, batch: torch.Tensor) -> Any:
            batch = batch.to(device, non_blocking=device.type == "cuda")
            return augment(split, epoch, rows, batch), on_device(labels[split][rows], device)

        def streamed_without_compositing() -> str | None:
            before = replace(decoder, composite=False).decode("train", sample)
            is_alike = np.array_equal(before, decoder.decode("train", sample))
            return None if is_alike else described.fingerprint

        return WorkerFeed(
            fingerprints_without={"compositing": streamed_without_compositing},
            info=described,
            sizes=splits.sizes,
            batch_size=self.batch_size,
            seed=seed,
            read=decoder,
            finish=finish,
            workers=self.workers,
            pin_memory=device.type == "cuda",
        )

    @cached_property
    def _listing(self) -> Listing:
        return listing(
            self.path, ({"val": self.val_path} if self.val_path else {}) | self.extra_sets
        )


@dataclass(frozen=True)
class _Decoder:
    files: dict[str, list[str]]
    size: int | None
    shape: tuple[int, ...]
    composite: bool = True

    def __call__(self, split: str, epoch: int, rows: Rows) -> torch.Tensor:
        import torch

        return torch.from_numpy(self.decode(split, rows))

    def decode(self, split: str, rows: Sequence[int] | Rows) -> NDArray[Any]:
        import numpy as np

        images = np.empty((len(rows), *self.shape), np.uint8)
        for i, row in enumerate(rows):
            file = self.files[split][row]
            image = decoded(file, self.size, self.composite)
            if image.shape != self.shape:
                raise InputError(
                    "image_size",
                    f"set it, since sizes differ: {file} is {image.shape[1]}x{image.shape[0]}, "
                    f"and {self.files['train'][0]} is {self.shape[1]}x{self.shape[0]}",
                )
            images[i] = image
        return images


def _decode_all(decoder: _Decoder, stamps: list[int]) -> dict[str, NDArray[Any]]:
    """`stamps` only tells cached copies apart."""
    return {split: decoder.decode(split, range(len(own))) for split, own in decoder.files.items()}


def _sampled_checksum(labelled: Sequence[tuple[str, int]]) -> str:
    """Of all the labels and the bytes of about 16 files."""
    content = [Path(file).read_bytes() for file, _ in labelled[:: 1 + len(labelled) // 16]]
    return hashlib.sha256(
        b"".join([*content, bytes(str([y for _, y in labelled]), "ascii")])
    ).hexdigest()[:16]
