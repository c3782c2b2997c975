"""Work out which folders under `data.path` hold the training, validation and test images."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from harness.data.images.walk import first_loose_image, has_images, subfolders
from harness.errors import InputError, join_names

log = logging.getLogger(__name__)

_PART_NAMES = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_LONG_PART_NAMES = {"training": "train", "testing": "test"}
"""These count only where there is no `train/`."""
_LIKE_A_PART = re.compile(r"(?:^|[\W_])(?P<word>train|test|val(?:id|\b|_))", re.IGNORECASE)
"""Finds a word that suggests a part, as in `train_jpg` or `seg_test`."""


def skip_wrapper_folders(root: Path) -> Path:
    """Go down through folders that hold only one other, as an archive often unpacks to."""
    while len(folders := subfolders(root)) == 1:
        inner = folders[0]
        if not subfolders(inner) or _LIKE_A_PART.search(inner.name):
            break
        if first_loose_image(inner) or first_loose_image(root):
            break
        root = inner
    return root


def find_part_folders(root: Path) -> dict[str, Path]:
    """Return the folder of each part: `train/` and those beside it, or `root` itself as `train`."""
    folders = subfolders(root)
    if _are_class_folders(folders):
        return {"train": root}

    parts = _match_part_names(folders)
    if "train" not in parts:
        cause = f"{root} has no train/ folder, with a folder a class in it"
        suspects = [folder for folder in folders if _is_like_a_part_with_classes(folder)]
        if suspects:
            cause += f", and {suspects[0].name}/ is no class. "
            cause += "Name the sets in data.path and data.val_path"
        raise InputError("path", cause)

    other_folders = [folder for folder in folders if folder not in parts.values()]
    unused = [f"{folder.name}/" for folder in other_folders if has_images(folder)]
    if unused:
        log.warning(
            "data.path: %s is not used, unless another key names it. The sets in %s are train/, "
            "val/ and test/",
            join_names(unused),
            root,
        )
    return parts


def _are_class_folders(folders: Sequence[Path]) -> bool:
    """Return whether `folders` are classes. A name can't tell: `train/` may hold railway trains."""
    if not folders or any(_is_like_a_part_with_classes(folder) for folder in folders):
        return False
    words = set()
    for folder in folders:
        match = _LIKE_A_PART.search(folder.name)
        if match is None:
            return True
        words.add(match["word"].lower())
    # Every name is like a part's. They are taken for parts if they would give a training set and
    # something to evaluate on, as `train_jpg` and `test_jpg` do, and `valid` and `not_valid` don't.
    could_be_parts = "train" in words and len(words) > 1
    return not could_be_parts


def _is_like_a_part_with_classes(folder: Path) -> bool:
    return bool(_LIKE_A_PART.search(folder.name) and subfolders(folder))


def _match_part_names(folders: Sequence[Path]) -> dict[str, Path]:
    """Return those of `folders` that have the name of a part, by that part."""
    has_train = any(folder.name.lower() == "train" for folder in folders)
    part_names = _PART_NAMES if has_train else _PART_NAMES | _LONG_PART_NAMES
    parts: dict[str, Path] = {}
    for folder in folders:
        part = part_names.get(folder.name.lower())
        if part is None:
            continue
        if part in parts:
            raise InputError("path", f"{parts[part]} and {folder} are both the {part} set")
        parts[part] = folder
    return parts
