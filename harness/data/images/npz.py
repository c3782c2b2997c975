"""Find and read the parts of a NumPy .npz file, under the names that people save them with.

The standard names are `x_train`, `y_train`, `x_val` and so on. An *alias* is another name for one
of those, such as `X_valid` or `train_images`. Functions that take an archive raise `ValueError`,
which `open_archive` turns into a refusal that names the file.
"""

from __future__ import annotations

import logging
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from harness.data.images.labelled import Labelled
from harness.errors import InputError, join_names

log = logging.getLogger(__name__)

EXPECTED = "a .npz file with x_train, y_train, x_test and y_test"

_PARTS = ("train", "val", "test")
_STANDARD_WORDS = {
    **dict.fromkeys(("x", "images", "inputs", "features", "data"), "x"),
    **dict.fromkeys(("y", "labels", "targets"), "y"),
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_ANY_WORD = "|".join(_STANDARD_WORDS)
_ONE_OR_TWO_WORDS = re.compile(rf"({_ANY_WORD})[\W_]?({_ANY_WORD})?")


class StoredParts(NamedTuple):
    """The parts of a file, by name."""

    parts: dict[str, Labelled]
    pixel_scale: int | None
    """The factor that turned the training images into bytes, if they were saved otherwise."""


@contextmanager
def open_archive(path: Path, key: str = "path") -> Iterator[Any]:
    """Open a .npz file. Whatever is wrong with it, inside the block too, is refused under `key`."""
    import numpy as np

    if not zipfile.is_zipfile(path):
        raise InputError(key, f"{path} is not {EXPECTED}, as numpy.savez writes it")
    try:
        with np.load(path, allow_pickle=False) as archive:
            yield archive
    except (ValueError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(key, f"{path}: {error}") from error


def count_training_examples(path: Path) -> int:
    """Return the number of rows in the file's `y_train`."""
    import numpy as np

    with open_archive(path) as archive:
        names = match_names(archive)
        _require_training_set(archive, names)
        return len(np.atleast_1d(archive[names["y_train"]]))


def has_validation_set(path: Path) -> bool:
    """Return whether the file has a `val` part, reading only the names of its arrays."""
    with open_archive(path) as archive:
        return _should_read("val", match_names(archive), holds_out=False)


def read_parts(
    path: Path,
    *,
    modified_ns: int = 0,
    wanted_targets: str | None = None,
    holds_out: bool = False,
    aliases: bool = True,
    shared_scale: bool = True,
) -> StoredParts:
    """Read the file's `train` part, and its `val` and `test` parts if it has them.

    `wanted_targets` is `classes` or `values`, if the task takes only those. `holds_out` says that
    the user asked to validate on a share of the training set. Without `shared_scale`, each part's
    images are scaled as if they were alone. `modified_ns` only tells cached copies of the file
    apart. Arrays that belong to no part are never read.
    """
    from harness.data.images.array_types import NotPixels

    with open_archive(path) as archive:
        names = match_names(archive, aliases)
        _require_training_set(archive, names)
        part_names = [part for part in _PARTS if _should_read(part, names, holds_out)]
        try:
            stored = _PartReader(archive, names, shared_scale).read(part_names, wanted_targets)
        except NotPixels:  # then none of the sets is, so that all stay on one scale
            reader = _PartReader(archive, names, may_be_pixels=False)
            stored = reader.read(part_names, wanted_targets)

        used_names = [names[f"{letter}_{part}"] for part in part_names for letter in "xy"]
        unused = [name for name in archive.files if name not in used_names]
        if unused:
            log.warning("data.path: %s also has %s, which are not used", path, join_names(unused))
    return stored


def read_validation_set(path: Path, key: str, stored: StoredParts, num_classes: int) -> Labelled:
    """Read a further validation set: the file's `x` and `y`, or else its `val` or `test` part."""
    with open_archive(path, key) as archive:
        names = match_names(archive)
        suffixes = [suffix for suffix in ("", "_val", "_test") if _has_pair(names, suffix)]
        if not suffixes:
            raise ValueError(f"has no x and y, only {', '.join(archive.files)}")
        labelled = _PartReader(archive, names).read_like_train(suffixes[0], stored)
        if labelled.has_classes and labelled.targets.max() >= num_classes:
            raise ValueError(f"class {labelled.targets.max()} is not in the training set")
    return labelled


def match_names(archive: Any, aliases: bool = True) -> dict[str, str]:
    """Map standard names to the names in the archive: `x_val` may be `X_valid` or `val_images`.

    Without `aliases`, a name may differ from the standard one only in its letter case.
    """
    candidates: dict[str, list[str]] = {}
    for name in archive.files:
        standard = _standard_name(name)
        if standard is not None:
            candidates.setdefault(standard, []).append(name)

    matched = {}
    for standard, names in candidates.items():
        exact = [name for name in names if name.lower() == standard]
        suffix = standard[1:]  # what follows the x or the y
        if exact:
            matched[standard] = exact[-1]
        elif len(names) > 1 and suffix and _has_pair(candidates, suffix):
            raise ValueError(f"{join_names(names)} could each be {standard}. Keep one")
        elif aliases:
            matched[standard] = names[0]
    return matched


def _standard_name(name: str) -> str | None:
    match = _ONE_OR_TWO_WORDS.fullmatch(name.lower())
    if match is None:
        return None
    words = [_STANDARD_WORDS[word] for word in match.groups() if word]
    return "_".join(sorted(words, key=len))  # which puts the x or the y first


def _has_pair(names: Mapping[str, object], suffix: str) -> bool:
    return f"x{suffix}" in names and f"y{suffix}" in names


def _require_training_set(archive: Any, names: Mapping[str, str]) -> None:
    for name in ("x_train", "y_train"):
        if name not in names:
            raise ValueError(f"has no {name}, only {', '.join(archive.files) or 'nothing'}")


def _should_read(part: str, names: Mapping[str, str], holds_out: bool) -> bool:
    """Return whether the file has a `part` that the run should use."""
    # A standard name leaves no doubt, so the part is read, and refused if half of it is missing.
    for standard in (f"x_{part}", f"y_{part}"):
        if names.get(standard, "").lower() == standard:
            return True
    # An alias is a guess, which gives way if the user asked to validate on a held-out share.
    if part == "val" and holds_out:
        return False
    return _has_pair(names, f"_{part}")


@dataclass(frozen=True)
class _PartReader:
    """Reads an archive's parts. The training set decides how all of them are converted."""

    archive: Any
    names: Mapping[str, str]
    shared_scale: bool = True
    may_be_pixels: bool = True

    def read(self, part_names: Sequence[str], wanted_targets: str | None) -> StoredParts:
        """Read these parts, of which the first is `train`."""
        from harness.data.images.array_types import convert_inputs, convert_targets, pixel_scale

        inputs, targets = self._read_pair("_train")
        scale = pixel_scale(inputs) if self.may_be_pixels else None
        inputs = convert_inputs("x_train", inputs, scale)
        train = Labelled(inputs, convert_targets("y_train", targets, wanted_targets))
        stored = StoredParts({"train": train}, scale)
        for part in part_names[1:]:
            stored.parts[part] = self.read_like_train(f"_{part}", stored)
        return stored

    def read_like_train(self, suffix: str, stored: StoredParts) -> Labelled:
        """Read the inputs and the targets whose names end in `suffix`, as `train`'s were read."""
        from harness.data.images.array_types import convert_inputs, convert_targets

        train = stored.parts["train"]
        inputs, targets = self._read_pair(suffix)
        inputs = convert_inputs(f"x{suffix}", inputs, self._scale_of(inputs, stored))
        targets = convert_targets(
            f"y{suffix}", targets, "classes" if train.has_classes else "values"
        )
        _check_alike(f"x{suffix}", inputs, "x_train", train.inputs)
        _check_alike(f"y{suffix}", targets, "y_train", train.targets)
        return Labelled(inputs, targets)

    def _scale_of(self, inputs: Any, stored: StoredParts) -> int | None:
        from harness.data.images.array_types import pixel_scale

        train_inputs: Any = stored.parts["train"].inputs
        if train_inputs.dtype != "uint8":
            return None
        scale_alone = pixel_scale(inputs)
        if not self.shared_scale:
            return scale_alone
        if stored.pixel_scale:
            return stored.pixel_scale
        # The training set was saved as bytes. Beside small counts, 0 and 1 are counts too.
        if scale_alone == 255 and train_inputs.max() < 255 and (inputs % 1 == 0).all():
            return 1
        return scale_alone

    def _read_pair(self, suffix: str) -> tuple[Any, Any]:
        inputs = _read_rows(self.archive, self.names, f"x{suffix}")
        targets = _read_rows(self.archive, self.names, f"y{suffix}")
        if len(inputs) != len(targets) or len(inputs) == 0:
            raise ValueError(f"x{suffix} has {len(inputs)} rows and y{suffix} has {len(targets)}")
        return inputs, targets


def _read_rows(archive: Any, names: Mapping[str, str], standard: str) -> Any:
    """Read the array that has this standard name. One that is missing has no rows."""
    import numpy as np

    if standard not in names:
        return np.empty(0)
    return np.atleast_1d(archive[names[standard]])


def _check_alike(name: str, array: Any, train_name: str, train_array: Any) -> None:
    if array.shape[1:] != train_array.shape[1:] or array.dtype != train_array.dtype:
        raise ValueError(f"{name} differs from {train_name} in shape or type")
