"""The images and texts that hooks log, as files in a run's `samples/`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from harness.errors import RunError
from harness.system.files import as_write_error

_FOLDER = "samples"
_FILE_NAME = re.compile(r"(?P<name>.+)-step-(?P<step>\d{8,})\.(png|txt)")


class LoggedSample(NamedTuple):
    """An image or a text that was logged under `name`, after `step` updates."""

    name: str
    step: int
    path: Path
    """A .png or a .txt file."""

    @property
    def is_image(self) -> bool:
        """Whether it is an image, and not a text."""
        return self.path.suffix == ".png"

    def text(self) -> str:
        """Return the text that was logged."""
        return self.path.read_text("utf-8", errors="replace")


def write_sample(folder: Path, name: str, step: int, suffix: str, content: bytes) -> LoggedSample:
    """Write a sample into a run's folder, in the place of any with that name and step."""
    if not isinstance(name, str) or not name:
        raise RunError(f"a sample's name must be some text, not {name!r:.80}")
    path = folder / _FOLDER / f"{quote(name, safe='')}-step-{step:08d}{suffix}"
    partial = path.with_suffix(".partial")
    with as_write_error(path):
        path.parent.mkdir(exist_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    return LoggedSample(name, step, path)


def logged_samples(folder: Path, completed: int) -> list[LoggedSample]:
    """Return the samples that a run had logged after `completed` updates, oldest first."""
    samples = []
    for path in (folder / _FOLDER).glob("*"):
        parts = _FILE_NAME.fullmatch(path.name)
        if parts and int(parts["step"]) <= completed:
            samples.append(LoggedSample(unquote(parts["name"]), int(parts["step"]), path))
    return sorted(samples, key=lambda sample: (sample.step, sample.name))
