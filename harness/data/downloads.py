"""CIFAR and MNIST, downloaded by torchvision on first use."""

from __future__ import annotations

import os
import socket
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.data.images import Images
from harness.engine.feed import Feed
from harness.errors import InputError, check_choice, describe_error

if TYPE_CHECKING:
    import torch

    from harness.data.images import Labelled

_SIZES = {"CIFAR10": 50_000, "CIFAR100": 50_000, "MNIST": 60_000, "FashionMNIST": 60_000}
_SILENT_SECONDS = 30


@dataclass(frozen=True, kw_only=True)
class Download(Images):
    """The torchvision dataset `name`, kept in `path` or else in a per-user cache."""

    name: str
    path: str | Path | None = None

    extra_val: None = field(default=None, init=False)

    def stored_size(self) -> int:
        return _SIZES[check_choice("name", self.name, _SIZES)]

    def load(self, seed: int, device: torch.device, scratch: Path | None = None) -> Feed:
        from platformdirs import user_cache_path

        from harness.data.decoded import once

        root = user_cache_path("lr-harness") if self.path is None else Path(str(self.path))
        stored, classes = once(
            _fetch, scratch, check_choice("name", self.name, _SIZES), root.expanduser()
        )
        if (found := len(stored["train"][0])) != self.stored_size():
            cause = (
                f"{root} holds {found} training images, and {self.name} has {self.stored_size()}"
            )
            raise InputError("path", cause)
        return self.in_memory(
            *self.choose(stored), seed, device, num_classes=len(classes), classes=classes
        )


def _fetch(name: str, root: Path) -> tuple[dict[str, Labelled], tuple[str, ...]]:
    import numpy as np
    import torchvision
    from filelock import FileLock

    kind = getattr(torchvision.datasets, name)
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_SILENT_SECONDS)  # torchvision sets none, and would wait for ever
    try:
        root.mkdir(parents=True, exist_ok=True)
        # Ranks and jobs start together, and only one may download.
        with FileLock(root / f".{name}.lock") if os.access(root, os.W_OK) else nullcontext():
            parts = {p: kind(root, train=p == "train", download=True) for p in ("train", "test")}
    except Exception as error:
        raise InputError("path", _by_hand(kind, root, error)) from error
    finally:
        socket.setdefaulttimeout(before)
    stored = {}
    for part, dataset in parts.items():
        images = np.ascontiguousarray(dataset.data)
        targets = np.asarray(dataset.targets).astype("int64")
        stored[part] = (images.reshape(*images.shape[:3], -1), targets)
    return stored, tuple(parts["train"].classes)


def _by_hand(kind: Any, root: Path, error: Exception) -> str:
    if hasattr(kind, "resources"):
        urls, folder = (
            [kind.mirrors[0] + name for name, _ in kind.resources],
            root / kind.__name__ / "raw",
        )
    else:
        urls, folder = [kind.url], root
    return (
        f"could not download {kind.__name__} ({describe_error(error)[:200]}).\n"
        f"Fetch this on another machine and put it, still packed, in {folder}\n  "
        + "\n  ".join(urls)
    )
