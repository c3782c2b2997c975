"""List image files by the folders that they lie in."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from harness.data.source import existing, key_of_part
from harness.errors import InputError, within

_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".ppm",
    ".pgm",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
)
_BESIDE_IMAGES = (".txt", ".csv", ".json", ".xml", ".md", ".db", ".ini")
_PARTS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_LIKE_A_PART = re.compile(r"(^|[\W_])(train|test|val(id|\b|_))", re.IGNORECASE)

Listing = tuple[tuple[str, ...], dict[str, list[tuple[str, int]]]]
"""The classes, and each part's (file, label) pairs."""


def listing(path: str | Path | None, others: Mapping[str, str | Path]) -> Listing:
    """`others` are folders of class folders, by the part that each is."""
    root = existing(path, "a folder with a folder of images for each class")
    if not root.is_dir():
        raise InputError("path", f"{root} is a file. It should be a folder with one for each class")
    parts, keys = _parts(root), {}
    for part, folder in others.items():
        keys[part] = key_of_part(part)
        if part in parts:
            raise InputError(keys[part], f"{parts[part]} is the validation set already")
        parts[part] = existing(folder, "a folder of class folders", keys[part])
        if parts[part].resolve().is_relative_to(parts["train"].resolve()):
            raise InputError(keys[part], f"{folder} lies among the training images")
    found = {}
    for part, folder in parts.items():
        with within(keys.get(part, "path")):
            found[part] = _by_class(folder)
    for part, by_class in found.items():
        for name in (name for name in by_class if not found["train"].get(name)):
            raise InputError(
                keys.get(part, "path"), f"{parts[part] / name}: the class has no training images"
            )
    labels = {name: label for label, name in enumerate(found["train"])}
    if parts["train"] == root and len(labels) < 2:
        cause = f"{root} needs a folder for each class, or train/ with those in it"
        raise InputError("path", f"{cause}, and has {', '.join(labels) or 'no folder'}")
    return tuple(labels), {
        part: [(file, labels[name]) for name, files in by_class.items() for file in files]
        for part, by_class in found.items()
    }


def _parts(root: Path) -> dict[str, Path]:
    """`train/` and those beside it, or else the root itself, whose folders are then classes."""
    folders = [Path(entry) for entry in _visible(root) if entry.is_dir()]
    nested = [
        f for f in folders if _LIKE_A_PART.search(f.name) and any(e.is_dir() for e in _visible(f))
    ]
    if not nested and not all(_LIKE_A_PART.search(folder.name) for folder in folders):
        return {"train": root}  # where train/ holds pictures of trains
    parts: dict[str, Path] = {}
    for folder in folders:
        part = _PARTS.get(folder.name.lower())
        if part and parts.setdefault(part, folder) != folder:
            raise InputError("path", f"{parts[part]} and {folder} are both the {part} set")
    if "train" not in parts:
        cause = f"{root} has no train/ folder, with a folder a class in it"
        advice = (
            f", and {nested[0].name}/ is no class. Name the sets in data.path and data.val_path"
        )
        raise InputError("path", cause + advice if nested else cause)
    return parts


def _visible(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]
    return sorted(kept, key=lambda entry: entry.name)


def _by_class(part: Path) -> dict[str, list[str]]:
    entries = _visible(part)
    for entry in entries:
        if entry.is_file() and entry.name.lower().endswith(_SUFFIXES):
            raise InputError("", f"{entry.path} has no class: put it in a folder named for one")
    return {entry.name: list(_images(entry.path)) for entry in entries if entry.is_dir()}


def _images(folder: str) -> Iterator[str]:
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _images(entry.path)
        elif not entry.name.lower().endswith(_BESIDE_IMAGES):
            yield entry.path  # whatever it is, it is either decoded or refused by name
