"""List image files by the folders that they lie in."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from unicodedata import normalize

from harness.data.pictures import is_an_image
from harness.data.source import existing, key_of_part
from harness.errors import InputError, join_names, prefix_keys

log = logging.getLogger(__name__)

_PICTURE = re.compile(
    r"\.(jpe?g|jfif|png|bmp|gif|p[pg]m|tiff?|webp|avif|hei[cf]|jxl)$", re.IGNORECASE
)
"""These are decoded, or refused by name. Any other file is taken if its content is an image."""
_BESIDE_IMAGES = (".txt", ".csv", ".json", ".xml", ".md", ".db", ".ini")
_OF_THE_SYSTEM = re.compile(
    r"\.|__MACOSX|__pycache__$|@eaDir$|\$RECYCLE\.BIN$|System Volume Information$|lost\+found$"
)
_PARTS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_LONGER_NAMES = {"training": "train", "testing": "test"}
_LIKE_A_PART = re.compile(r"(^|[\W_])(train|test|val(id|\b|_))", re.IGNORECASE)

Listing = tuple[tuple[str, ...], dict[str, list[tuple[str, int]]]]
"""The classes, and each part's (file, label) pairs."""


def listing(path: str | Path | None, others: Mapping[str, str | Path]) -> Listing:
    """`others` are folders of class folders, by the part that each is."""
    root = existing(path, "a folder with a folder of images for each class")
    if not root.is_dir():
        raise InputError("path", f"{root} is a file. It should be a folder with one for each class")
    parts, strays = _parts(root := _unwrapped(root)), list[str]()
    with prefix_keys("path"):
        found = {"train": _by_class(parts["train"], strays)}
    classes = found["train"].keys()
    for part in parts.keys() - {"train"}:
        if not any(map(_has_images, _folders_of(classes, parts[part]))):
            log.warning(
                "data.path: %s has no images in folders named for the classes, and is passed over",
                parts.pop(part),
            )
    for part, folder in others.items():
        key = key_of_part(part)
        if part in parts:
            raise InputError(key, f"{parts[part]} is the validation set already")
        parts[part] = existing(folder, "a folder of class folders", key)
        if parts[part].resolve().is_relative_to(parts["train"].resolve()):
            raise InputError(key, f"{folder} lies among the training images")
    for part, folder in parts.items():
        with prefix_keys(key_of_part(part) if part in others else "path"):
            found[part] = found.get(part) or _by_class(folder, strays, classes)
            for name, files in found[part].items():
                if (files or part == "train") and not found["train"].get(name):
                    raise InputError("", f"{folder / name}: the class has no training images")
    if parts["train"] == root and len(classes) < 2:
        cause = f"{root} needs a folder for each class, or train/ with those in it"
        raise InputError("path", f"{cause}, and has {', '.join(classes) or 'no folder'}")
    if strays:
        log.warning("data.path: passing over what is not an image: %s", join_names(strays))
    labels = {name: label for label, name in enumerate(classes)}
    return tuple(labels), {
        part: [(file, labels[name]) for name, files in found[part].items() for file in files]
        for part in parts
    }


def _unwrapped(root: Path) -> Path:
    """An archive often unpacks to a folder within a folder."""
    while len(inner := _folders(root)) == 1 and len(_folders(inner[0])) > 0:
        if _LIKE_A_PART.search(inner[0].name) or _loose_image(inner[0]) or _loose_image(root):
            break
        root = inner[0]
    return root


def _parts(root: Path) -> dict[str, Path]:
    """`train/` and those beside it, or else the root itself, whose folders are then classes."""
    folders = _folders(root)
    nested = [f for f in folders if _LIKE_A_PART.search(f.name) and _folders(f)]
    words = [_LIKE_A_PART.search(folder.name) for folder in folders]
    are_training = {word[2].lower() == "train" for word in words if word}
    if folders and not nested and not (all(words) and len(are_training) == 2):
        return {"train": root}  # where train/ holds pictures of trains
    is_short = any(folder.name.lower() == "train" for folder in folders)
    names, parts = _PARTS if is_short else _PARTS | _LONGER_NAMES, dict[str, Path]()
    for folder in folders:
        part = names.get(folder.name.lower())
        if part and parts.setdefault(part, folder) != folder:
            raise InputError("path", f"{parts[part]} and {folder} are both the {part} set")
    if "train" not in parts:
        cause = f"{root} has no train/ folder, with a folder a class in it"
        if nested:
            cause += (
                f", and {nested[0].name}/ is no class. Name the sets in data.path and data.val_path"
            )
        raise InputError("path", cause)
    if unused := [f"{f.name}/" for f in folders if f not in parts.values() and _has_images(f)]:
        log.warning(
            "data.path: %s is not used, unless another key names it. The sets in %s are train/, "
            "val/ and test/",
            *(join_names(unused), root),
        )
    return parts


def _visible(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if not _OF_THE_SYSTEM.match(entry.name)]
    return sorted(kept, key=lambda entry: entry.name)


def _folders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _visible(folder) if entry.is_dir()]


def _folders_of(classes: Collection[str], part: Path) -> list[Path]:
    return [folder for folder in _folders(part) if _class_of(folder.name, classes) in classes]


def _loose_image(folder: Path) -> str | None:
    return next((e.path for e in _visible(folder) if e.is_file() and _PICTURE.search(e.name)), None)


def _has_images(folder: Path) -> bool:
    return any(_images(folder, []))


def _class_of(name: str, classes: Collection[str]) -> str:
    """macOS writes an accent as a character of its own, and Windows ignores letter case."""
    if (name := normalize("NFC", name)) in classes:
        return name
    alike = [known for known in classes if known.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else name


def _by_class(part: Path, strays: list[str], classes: Collection[str] = ()) -> dict[str, list[str]]:
    if loose := _loose_image(part):
        raise InputError("", f"{loose} has no class: put it in a folder named for one")
    found: dict[str, list[str]] = {}
    for folder in _folders(part):
        found.setdefault(_class_of(folder.name, classes), []).extend(_images(folder, strays))
    return found


def _images(folder: str | Path, strays: list[str]) -> Iterator[str]:
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _images(entry.path, strays)
        elif _PICTURE.search(entry.name):
            yield entry.path
        elif not entry.name.lower().endswith(_BESIDE_IMAGES):
            if entry.is_file() and is_an_image(entry.path):
                yield entry.path
            else:
                strays.append(entry.path)
