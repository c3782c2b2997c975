"""The data source for CIFAR and MNIST, which torchvision downloads on first use."""

from __future__ import annotations

import os
import socket
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.data.cache import decode_once
from harness.data.images.labelled import Labelled
from harness.data.images.source import ImageSource
from harness.engine.feed import Feed
from harness.errors import InputError, check_choice, describe_error

if TYPE_CHECKING:
    import torch

_TRAIN_SIZES = {"CIFAR10": 50_000, "CIFAR100": 50_000, "MNIST": 60_000, "FashionMNIST": 60_000}
_TIMEOUT_SECONDS = 30
_MAX_ERROR_CHARACTERS = 200


@dataclass(frozen=True, kw_only=True)
class Download(ImageSource):
    """An image dataset that torchvision downloads on first use.

    `name` is `CIFAR10`, `CIFAR100`, `MNIST` or `FashionMNIST`. The files are kept in the folder
    `path`, or else in a per-user cache.

    >>> data = Download(name="CIFAR10", crop_pad=4, flip=True)
    """

    name: str
    path: str | Path | None = None

    extra_val: None = field(default=None, init=False)

    def stored_size(self) -> int:
        """Return the number of training images, without downloading them."""
        return _TRAIN_SIZES[self._torchvision_name()]

    def load(self, seed: int, device: torch.device, scratch: Path | None = None) -> Feed:
        """Download the dataset if need be, and return a feed that keeps it on the device."""
        from platformdirs import user_cache_path

        root = user_cache_path("lr-harness") if self.path is None else Path(str(self.path))
        parts, classes = decode_once(
            _read_dataset, scratch, name=self._torchvision_name(), root=root.expanduser()
        )
        size = len(parts["train"].inputs)
        if size != self.stored_size():
            cause = f"{root} holds {size} training images, and {self.name} has {self.stored_size()}"
            raise InputError("path", cause)
        splits, arrays = self.split_arrays(parts)
        return self.build_memory_feed(
            splits, arrays, seed, device, num_classes=len(classes), classes=classes
        )

    def _torchvision_name(self) -> str:
        return check_choice("name", self.name, _TRAIN_SIZES)


def _read_dataset(name: str, root: Path) -> tuple[dict[str, Labelled], tuple[str, ...]]:
    """Return the dataset's `train` and `test` parts, and the names of its classes."""
    import torchvision

    dataset_class = getattr(torchvision.datasets, name)
    try:
        root.mkdir(parents=True, exist_ok=True)
        # torchvision sets no timeout, and would wait for ever for a silent server.
        with _socket_timeout(_TIMEOUT_SECONDS), _download_lock(name, root):
            train = dataset_class(root, train=True, download=True)
            test = dataset_class(root, train=False, download=True)
    except Exception as error:
        raise InputError("path", _manual_download_advice(dataset_class, root, error)) from error
    return {"train": _to_arrays(train), "test": _to_arrays(test)}, tuple(train.classes)


@contextmanager
def _socket_timeout(seconds: float) -> Iterator[None]:
    previous = socket.getdefaulttimeout()
    socket.setdefaulttimeout(seconds)
    try:
        yield
    finally:
        socket.setdefaulttimeout(previous)


def _download_lock(name: str, root: Path) -> AbstractContextManager[object]:
    """Return the lock that lets only one download, of the ranks and jobs that start together."""
    from filelock import FileLock

    if not os.access(root, os.W_OK):  # a read-only copy can't be locked, and needs no lock
        return nullcontext()
    return FileLock(root / f".{name}.lock")


def _to_arrays(dataset: Any) -> Labelled:
    import numpy as np

    images = np.ascontiguousarray(dataset.data)
    images = images.reshape(*images.shape[:3], -1)  # MNIST has no axis of channels
    return Labelled(images, np.asarray(dataset.targets).astype("int64"))


def _manual_download_advice(dataset_class: Any, root: Path, error: Exception) -> str:
    """Return a message that says which files to fetch by hand, and where to put them."""
    name = dataset_class.__name__
    if hasattr(dataset_class, "resources"):  # MNIST comes as several files
        urls = [dataset_class.mirrors[0] + file for file, _ in dataset_class.resources]
        folder = root / name / "raw"
    else:
        urls = [dataset_class.url]
        folder = root
    return (
        f"could not download {name} ({describe_error(error)[:_MAX_ERROR_CHARACTERS]}).\n"
        f"Fetch this on another machine and put it, still packed, in {folder}\n  "
        + "\n  ".join(urls)
    )
