"""Find the folders and the image files under a folder, in an order that every system agrees on."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from harness.data.images.decoding import has_image_content

_IMAGE_SUFFIX = re.compile(
    r"\.(jpe?g|jfif|png|bmp|gif|p[pg]m|tiff?|webp|avif|hei[cf]|jxl)$", re.IGNORECASE
)
"""Such a file is decoded, or refused by name. Any other is taken if its content is an image."""
_NOTE_SUFFIXES = (".txt", ".csv", ".json", ".xml", ".md", ".db", ".ini")
"""Such files often lie beside images, and are passed over without a warning."""
_SYSTEM_NAME = re.compile(
    r"\.|__MACOSX|__pycache__$|@eaDir$|\$RECYCLE\.BIN$|System Volume Information$|lost\+found$"
)
"""Matches the start of hidden names, and of those that operating systems and archivers leave."""


def subfolders(folder: Path) -> list[Path]:
    """Return the folders directly in `folder`, sorted by name."""
    return [Path(entry) for entry in _visible_entries(folder) if entry.is_dir()]


def first_loose_image(folder: Path) -> str | None:
    """Return an image that lies directly in `folder`, or None if there is none."""
    for entry in _visible_entries(folder):
        if entry.is_file() and _IMAGE_SUFFIX.search(entry.name):
            return entry.path
    return None


def has_images(folder: Path) -> bool:
    """Return whether there is an image in `folder`, at any depth."""
    return any(walk_images(folder, non_images=[]))


def walk_images(folder: str | Path, non_images: list[str]) -> Iterator[str]:
    """Yield the images in `folder`, at any depth. Unexpected files are added to `non_images`."""
    for entry in _visible_entries(folder):
        if entry.is_dir():
            yield from walk_images(entry.path, non_images)
        elif _IMAGE_SUFFIX.search(entry.name):
            yield entry.path
        elif entry.name.lower().endswith(_NOTE_SUFFIXES):
            continue
        elif entry.is_file() and has_image_content(entry.path):
            yield entry.path
        else:
            non_images.append(entry.path)


def _visible_entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not _SYSTEM_NAME.match(entry.name)]
    return sorted(visible, key=lambda entry: entry.name)
