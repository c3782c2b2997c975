"""List the image files of each part, labelled by the class folders that they lie in."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from harness.data.images.part_folders import find_part_folders, skip_wrapper_folders
from harness.data.images.walk import first_loose_image, has_images, subfolders, walk_images
from harness.data.paths import check_path, config_key
from harness.errors import InputError, join_names, prefix_keys

log = logging.getLogger(__name__)

_ImagesByClass = dict[str, list[str]]


class LabelledFile(NamedTuple):
    """An image file, and the index of its class."""

    path: str
    label: int


class Listing(NamedTuple):
    """The names of the classes, and the files of each stored part."""

    classes: tuple[str, ...]
    files: dict[str, list[LabelledFile]]


def list_images(path: str | Path | None, validation_folders: Mapping[str, str | Path]) -> Listing:
    """List the images under `path`, and those in `validation_folders`, which is keyed by part.

    The classes are those of the training set, in the order of their folders' names.
    """
    root = check_path("path", path, "a folder with a folder of images for each class")
    if not root.is_dir():
        raise InputError("path", f"{root} is a file. It should be a folder with one for each class")
    root = skip_wrapper_folders(root)
    part_folders = find_part_folders(root)

    non_images: list[str] = []
    with prefix_keys("path"):
        train_images = _images_by_class(part_folders["train"], non_images)
    classes = tuple(train_images)
    part_folders = _drop_unlabelled_parts(part_folders, classes)
    for part, given_path in validation_folders.items():
        part_folders[part] = _check_validation_folder(part, given_path, part_folders)

    files = {}
    for part, folder in part_folders.items():
        with prefix_keys(config_key(part) if part in validation_folders else "path"):
            if part == "train":
                images = train_images
            else:
                images = _images_by_class(folder, non_images, classes)
            _check_classes_are_trained_on(part, folder, images, train_images)
        files[part] = _label_files(images, classes)

    if part_folders["train"] == root and len(classes) < 2:
        cause = f"{root} needs a folder for each class, or train/ with those in it"
        raise InputError("path", f"{cause}, and has {', '.join(classes) or 'no folder'}")
    if non_images:
        log.warning("data.path: passing over what is not an image: %s", join_names(non_images))
    return Listing(classes, files)


def _images_by_class(
    folder: Path, non_images: list[str], known_classes: Collection[str] = ()
) -> _ImagesByClass:
    """List the images in each class folder of a part. Other files are added to `non_images`."""
    loose_image = first_loose_image(folder)
    if loose_image:
        raise InputError("", f"{loose_image} has no class: put it in a folder named for one")
    images: _ImagesByClass = {}
    for class_folder in subfolders(folder):
        name = _class_name(class_folder, known_classes)
        images.setdefault(name, []).extend(walk_images(class_folder, non_images))
    return images


def _class_name(folder: Path, known_classes: Collection[str]) -> str:
    """Return the class that a folder is named for, as `known_classes` spells it if it is there.

    macOS writes an accent as a character of its own, and Windows ignores letter case.
    """
    name = normalize("NFC", folder.name)
    if name in known_classes:
        return name
    matches = [known for known in known_classes if known.casefold() == name.casefold()]
    return matches[0] if len(matches) == 1 else name


def _drop_unlabelled_parts(
    part_folders: Mapping[str, Path], classes: Collection[str]
) -> dict[str, Path]:
    """Leave out, with a warning, a `val/` or `test/` that has no images of a known class."""
    labelled = {}
    for part, folder in part_folders.items():
        if part == "train" or _has_labelled_images(folder, classes):
            labelled[part] = folder
        else:
            log.warning(
                "data.path: %s has no images in folders named for the classes, and is passed over",
                folder,
            )
    return labelled


def _has_labelled_images(folder: Path, classes: Collection[str]) -> bool:
    for class_folder in subfolders(folder):
        if _class_name(class_folder, classes) in classes and has_images(class_folder):
            return True
    return False


def _check_validation_folder(part: str, path: str | Path, part_folders: Mapping[str, Path]) -> Path:
    """Return the folder that `val_path` or `extra_val` names, if it can be validated on."""
    key = config_key(part)
    if part in part_folders:
        raise InputError(key, f"{part_folders[part]} is the validation set already")
    folder = check_path(key, path, "a folder of class folders")
    if folder.resolve().is_relative_to(part_folders["train"].resolve()):
        raise InputError(key, f"{path} lies among the training images")
    return folder


def _check_classes_are_trained_on(
    part: str, folder: Path, images: _ImagesByClass, train_images: _ImagesByClass
) -> None:
    for name, paths in images.items():
        # An empty folder in another part does no harm. In `train` it would become a class.
        is_in_use = bool(paths) or part == "train"
        if is_in_use and not train_images.get(name):
            raise InputError("", f"{folder / name}: the class has no training images")


def _label_files(images: _ImagesByClass, classes: Sequence[str]) -> list[LabelledFile]:
    labels = {name: label for label, name in enumerate(classes)}
    files = []
    for name, paths in images.items():
        files += [LabelledFile(path, labels[name]) for path in paths]
    return files
