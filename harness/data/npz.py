"""Read the splits in a NumPy .npz file, under the names and types that people save them with."""

from __future__ import annotations

import logging
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.data.source import chunks
from harness.errors import InputError, join_names

if TYPE_CHECKING:
    from harness.data.images import Labelled

log = logging.getLogger(__name__)

EXPECTED = "a .npz file with x_train, y_train, x_test and y_test"
MAX_CLASSES = 10**6
PARTS = ("train", "val", "test")

_WORDS = {
    **dict.fromkeys(("x", "images", "inputs", "features", "data"), "x"),
    **dict.fromkeys(("y", "labels", "targets"), "y"),
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_NAME = re.compile(rf"({'|'.join(_WORDS)})[\W_]?({'|'.join(_WORDS)})?")


@contextmanager
def opened(path: Path, key: str = "path") -> Iterator[Any]:
    """Whatever is wrong with the file, inside the block too, is refused under `key`."""
    import numpy as np

    if not zipfile.is_zipfile(path):
        raise InputError(key, f"{path} is not {EXPECTED}, as numpy.savez writes it")
    try:
        with np.load(path, allow_pickle=False) as archive:
            yield archive
    except (ValueError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(key, f"{path}: {error}") from error


def names_in(archive: Any, only_ours: bool = False) -> dict[str, str]:
    """The file's name for each of ours: `x_val` may be `X_valid` or `val_images`."""
    found: dict[str, list[str]] = {}
    for name in archive.files:
        if match := _NAME.fullmatch(name.lower()):
            words = sorted((_WORDS[word] for word in match.groups() if word), key=len)
            found.setdefault("_".join(words), []).append(name)
    chosen = {}
    for ours, names in found.items():
        if exact := [name for name in names if name.lower() == ours]:
            chosen[ours] = exact[-1]
        elif len(names) > 1 and ours[1:] and {f"x{ours[1:]}", f"y{ours[1:]}"} <= found.keys():
            raise ValueError(f"{join_names(names)} could each be {ours}. Keep one")
        elif not only_ours:
            chosen[ours] = names[0]
    return chosen


def training_names(archive: Any, only_ours: bool = False) -> dict[str, str]:
    names = names_in(archive, only_ours)
    for name in ("x_train", "y_train"):
        if name not in names:
            raise ValueError(f"has no {name}, only {', '.join(archive.files) or 'nothing'}")
    return names


def read_splits(
    path: Path, version: int, as_classes: bool, holds_out: bool, only_ours: bool = False
) -> dict[str, Labelled]:
    """`version` only tells cached copies apart. Arrays that are no split's are never read."""
    with opened(path) as archive:
        names, stored = training_names(archive, only_ours), dict[str, "Labelled"]()
        for part in PARTS:
            x, y = names.get(f"x_{part}"), names.get(f"y_{part}")
            is_ours = f"x_{part}" == str(x).lower() or f"y_{part}" == str(y).lower()
            if is_ours or (x and y and not (holds_out and part == "val")):
                stored[part] = pair(archive, names, f"_{part}", as_classes, stored.get("train"))
        used = {names[f"{axis}_{part}"] for axis in "xy" for part in stored}
        if unused := [name for name in archive.files if name not in used]:
            log.warning("data.path: %s also has %s, which are not used", path, join_names(unused))
    return stored


def pair(
    archive: Any, names: Mapping[str, str], end: str, as_classes: bool, train: Labelled | None
) -> Labelled:
    """The inputs and targets whose names have that ending, in the form that `train` has."""
    import numpy as np

    x, y = (np.atleast_1d(archive[names[a + end]]) if a + end in names else () for a in "xy")
    if len(x) != len(y) or not len(x):
        raise ValueError(f"x{end} has {len(x)} rows and y{end} has {len(y)}")
    x = _inputs(f"x{end}", x, may_be_pixels=train is None or train[0].dtype == "uint8")
    y = _targets(f"y{end}", y, as_classes)
    for axis, first, own in zip("xy", train or (), (x, y), strict=False):
        if (first.shape[1:], first.dtype) != (own.shape[1:], own.dtype):
            raise ValueError(f"{axis}{end} differs from {axis}_train in shape or type")
    return x, y


def _numbers(name: str, array: Any) -> Any:
    import numpy as np

    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, not {array.dtype}")
    if array.dtype.kind == "f" and not all(np.isfinite(own).all() for own in chunks(array)):
        raise ValueError(f"{name} holds NaN or infinity")
    return np.ascontiguousarray(array)


def _inputs(name: str, x: Any, may_be_pixels: bool) -> Any:
    """Pixels as uint8 NHWC, or else float32 as the model will get them."""
    x = _numbers(name, x)
    if x.dtype == "uint8" and x.ndim == 3:
        return x[..., None]
    if x.ndim <= 3:
        return (x[:, None] if x.ndim == 1 else x).astype("float32", copy=False)
    if x.ndim > 4:
        raise ValueError(f"{name} is {x.shape}, and images must be (N,H,W,C)")
    is_first = x.shape[1] in (1, 3) and x.shape[3] not in (1, 3)
    if x.dtype == "uint8":
        if is_first:
            raise ValueError(
                f"{name} {x.shape} has its channels first: save x.transpose(0, 2, 3, 1)"
            )
        return x
    if not is_first and x.shape[3] > 4:
        raise ValueError(f"{name} is {x.dtype} {x.shape}, and images have 1 to 4 channels")
    last = x.transpose(0, 2, 3, 1) if is_first else x
    if may_be_pixels and (pixels := _as_pixels(last)) is not None:
        return pixels
    return last.transpose(0, 3, 1, 2).astype("float32", copy=False)


def _as_pixels(x: Any) -> Any:
    """The bytes that these values were made from, if they are 0 to 255 or that over 255."""
    import numpy as np

    if x.min() < 0 or (top := x.max()) > 255:
        return None
    pixels, slack = np.empty(x.shape, np.uint8), 0.1 if x.dtype == "float16" else 1e-3
    for own, target in zip(chunks(x), chunks(pixels), strict=True):
        levels = own.astype("float32") * (255 if top <= 1 else 1)
        target[...] = levels.round()
        if np.abs(levels - target).max() > slack:
            return None
    return pixels


def _targets(name: str, y: Any, as_classes: bool) -> Any:
    y = _numbers(name, y).reshape(len(y), -1)
    if y.dtype.kind == "f" and not (as_classes and (y % 1 == 0).all()):
        return y.astype("float32", copy=False)
    if y.shape[1] > 1:
        raise ValueError(f"{name} must have one class a row. If it is one-hot, save y.argmax(1)")
    if y.min() < 0 or int(y.max()) >= MAX_CLASSES:
        raise ValueError(f"{name} runs from {y.min()} to {y.max()}, and classes count from 0")
    return y[:, 0].astype("int64")
