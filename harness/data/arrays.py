"""Data from a NumPy .npz file, the shipped digits among them."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.data import npz
from harness.data.images import Images, fingerprint
from harness.data.source import existing, key_of_part
from harness.engine.feed import Feed
from harness.errors import InputError

if TYPE_CHECKING:
    import torch

    from harness.data.images import Labelled


@dataclass(frozen=True, kw_only=True)
class Arrays(Images):
    """`x_train`, `y_train`, `x_test`, `y_test`, and optionally `x_val` and `y_val`.

    Inputs are images (NHWC, or uint8 NHW for grey), or features that are used as they are. Integer
    targets are classes. Floats are values to regress on, unless they are whole and the task
    classifies.
    """

    path: str | Path | None = None
    task_targets: tuple[str, ...] | None = field(default=None, init=False, repr=False)
    """What the run's task takes, which the run fills in."""
    model_classes: int | None = field(default=None, init=False, repr=False)
    """How many classes a branch's model has, which the run fills in."""

    def file(self) -> Path:
        return existing(self.path, npz.EXPECTED)

    def stored_size(self) -> int:
        import numpy as np

        with npz.opened(self.file()) as archive:
            return len(np.atleast_1d(archive[npz.training_names(archive)["y_train"]]))

    def load(self, seed: int, device: torch.device, scratch: Path | None = None) -> Feed:
        from harness.data.decoded import once

        path = self.file()
        # Decompressing is the only decoding there is, and only a large file makes it worth sharing.
        shared = scratch if path.stat().st_size > 2**24 else None
        how = (path.stat().st_mtime_ns, self.task_targets == ("classes",), bool(self.val_fraction))
        stored = once(npz.read_splits, shared, path, *how)
        inputs, targets = stored["train"]
        for key in ("crop_pad", "flip", "mean", "std"):
            if getattr(self, key) and inputs.dtype != "uint8":
                cause = f"applies to pixels of 0 to 255, and {path} holds other values"
                raise InputError(key, cause)
        info: dict[str, Any] = {"targets": "values", "num_classes": targets.shape[-1]}
        if targets.dtype.kind != "f":
            highest = max(int(y.max()) for _, y in stored.values())
            info = {"targets": "classes", "num_classes": max(1 + highest, self.model_classes or 0)}
        extra = {
            split: _extra(split, file, stored["train"], info["num_classes"])
            for split, file in self.extra_sets.items()
        }
        feed = self.in_memory(*self.choose(stored | extra), seed, device, **info)
        feed.fingerprints_without = {"validation_aliases": self._fingerprint_without_aliases}
        return feed

    def _fingerprint_without_aliases(self) -> str | None:
        with npz.opened(self.file()) as archive:
            if npz.names_in(archive) == npz.names_in(archive, only_ours=True):
                return None
        stored = npz.read_splits(self.file(), 0, False, False, only_ours=True)
        return fingerprint(self.choose(stored)[1])


@dataclass(frozen=True, kw_only=True)
class Digits(Arrays):
    """The 1,797 handwritten digits of Alpaydin and Kaynak: see digits.md, beside this file."""

    path: None = field(default=None, init=False)

    def file(self) -> Path:
        return Path(__file__).with_name("digits.npz")

    def stored_size(self) -> int:
        return 1437


def _extra(split: str, file: str, train: Labelled, classes: int) -> Labelled:
    """Another validation set: a file's `x` and `y`, or else its validation or test set."""
    path = existing(file, "a .npz file with x and y", key := key_of_part(split))
    with npz.opened(path, key) as archive:
        names, are_classes = npz.names_in(archive), train[1].dtype.kind != "f"
        end = next((e for e in ("", "_val", "_test") if {f"x{e}", f"y{e}"} <= names.keys()), None)
        if end is None:
            raise ValueError(f"has no x and y, only {', '.join(archive.files)}")
        x, y = npz.pair(archive, names, end, are_classes, train)
        if are_classes and y.max() >= classes:
            raise ValueError(f"class {y.max()} is not in the training set")
    return x, y
