"""Data from a NumPy .npz file, the shipped digits among them."""

from __future__ import annotations

import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.data.images import Images
from harness.data.source import existing, key_of_part
from harness.engine.protocols import Feed
from harness.errors import InputError

if TYPE_CHECKING:
    import torch

    from harness.data.images import Labelled

_EXPECTED = "a .npz file with x_train, y_train, x_test and y_test"
MAX_CLASSES = 10**6


@dataclass(frozen=True, kw_only=True)
class Arrays(Images):
    """`x_train`, `y_train`, `x_test`, `y_test`, and optionally `x_val` and `y_val`.

    Inputs are uint8 images (NHWC, or NHW for grey), or features that are used as they are. Integer
    targets are classes; floats are values to regress on.
    """

    path: str | Path | None = None

    def file(self) -> Path:
        return existing(self.path, _EXPECTED)

    def stored_size(self) -> int:
        return len(_read(self.file(), "y_train")["y_train"])

    def load(self, seed: int, device: torch.device, scratch: Path | None = None) -> Feed:
        from harness.data.decoded import once

        path = self.file()
        # Decompressing is the only decoding there is, and only a large file makes it worth sharing.
        large = path.stat().st_size > 2**24
        stored, info = once(_checked, scratch if large else None, path, path.stat().st_mtime_ns)
        stored = stored | {
            split: _extra(split, file, stored["train"]) for split, file in self.extra_sets.items()
        }
        for key in ("crop_pad", "flip", "mean", "std"):
            if getattr(self, key) and stored["train"][0].dtype != "uint8":
                raise InputError(key, f"applies to uint8 images, and {path} holds features")
        return self.in_memory(*self.choose(stored), seed, device, **info)


@dataclass(frozen=True, kw_only=True)
class Digits(Arrays):
    """The 1,797 handwritten digits of Alpaydin and Kaynak: see digits.md, beside this file."""

    path: None = field(default=None, init=False)

    def file(self) -> Path:
        return Path(__file__).with_name("digits.npz")

    def stored_size(self) -> int:
        return 1437


def _read(path: Path, *names: str) -> dict[str, Any]:
    """The arrays named, or all of them. Names are matched in any letter case."""
    import numpy as np

    if not zipfile.is_zipfile(path):
        raise InputError("path", f"{path} is not {_EXPECTED}, as numpy.savez writes it")
    try:
        with np.load(path, allow_pickle=False) as archive:
            found = {name.lower(): name for name in archive.files}
            for name in ("x_train", "y_train"):
                if name not in found:
                    raise ValueError(f"has no {name}, only {', '.join(archive.files) or 'nothing'}")
            return {name: np.atleast_1d(archive[found[name]]) for name in names or found}
    except (ValueError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError("path", f"{path}: {error}") from error


def _checked(path: Path, version: int) -> tuple[dict[str, Labelled], dict[str, Any]]:
    """The file's parts in standard form. `version` only tells cached copies apart."""
    arrays, stored = _read(path), {}
    try:
        for part in ("train", "val", "test"):
            x, y = arrays.get(f"x_{part}"), arrays.get(f"y_{part}")
            if x is None and y is None:
                continue
            if x is None or y is None or len(x) != len(y) or not len(x):
                sizes = [0 if array is None else len(array) for array in (x, y)]
                raise ValueError(f"x_{part} has {sizes[0]} rows and y_{part} has {sizes[1]}")
            stored[part] = (_inputs(f"x_{part}", x), _targets(f"y_{part}", y))
            for axis, first, own in zip("xy", stored["train"], stored[part], strict=True):
                if (first.shape[1:], first.dtype) != (own.shape[1:], own.dtype):
                    raise ValueError(f"{axis}_{part} differs from {axis}_train in shape or type")
    except ValueError as error:
        raise InputError("path", f"{path}: {error}") from error
    targets = stored["train"][1]
    if targets.dtype.kind == "f":
        return stored, {"targets": "values", "num_classes": targets.shape[1]}
    return stored, {
        "targets": "classes",
        "num_classes": 1 + max(int(y.max()) for _, y in stored.values()),
    }


def _extra(split: str, file: str, train: Labelled) -> Labelled:
    """Another validation set: a file's `x` and `y`, or else its validation or test set."""
    import numpy as np

    path = existing(file, "a .npz file with x and y", key := key_of_part(split))
    try:
        with np.load(path, allow_pickle=False) as archive:
            found = {name.lower(): name for name in archive.files}
            end = next(
                (e for e in ("", "_val", "_test") if {f"x{e}", f"y{e}"} <= found.keys()), None
            )
            if end is None:
                raise ValueError(f"has no x and y, only {', '.join(archive.files)}")
            x, y = _inputs("x", archive[found[f"x{end}"]]), _targets("y", archive[found[f"y{end}"]])
        if len(x) != len(y) or [(a.shape[1:], a.dtype) for a in (x, y)] != [
            (a.shape[1:], a.dtype) for a in train
        ]:
            raise ValueError("x and y must be of one length, and shaped as the training set's")
        if y.dtype.kind != "f" and y.max() > train[1].max():
            raise ValueError(f"class {y.max()} is not in the training set")
    except (ValueError, OSError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(key, f"{path}: {error}") from error
    return x, y


def _numbers(name: str, array: Any) -> Any:
    import numpy as np

    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, not {array.dtype}")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or infinity")
    return np.ascontiguousarray(array)


def _inputs(name: str, x: Any) -> Any:
    x = _numbers(name, x)
    if x.dtype == "uint8" and x.ndim == 3:
        return x[..., None]
    if x.ndim <= 3:
        return (x[:, None] if x.ndim == 1 else x).astype("float32")
    if x.dtype != "uint8" or x.ndim > 4:
        raise ValueError(
            f"{name} is {x.dtype} {x.shape}, and images must be uint8 (N,H,W,C), 0 to 255"
        )
    if x.shape[1] in (1, 3) and x.shape[3] not in (1, 3):
        raise ValueError(f"{name} {x.shape} has its channels first: save x.transpose(0, 2, 3, 1)")
    return x


def _targets(name: str, y: Any) -> Any:
    y = _numbers(name, y).reshape(len(y), -1)
    if y.dtype.kind == "f":
        return y.astype("float32")
    if y.shape[1] > 1:
        raise ValueError(f"{name} must have one class a row. If it is one-hot, save y.argmax(1)")
    if y.min() < 0 or int(y.max()) >= MAX_CLASSES:
        raise ValueError(f"{name} runs from {y.min()} to {y.max()}, and classes count from 0")
    return y[:, 0].astype("int64")
