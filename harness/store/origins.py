"""An origin is the saved state that a run starts from: its `init_from`, or a branch's checkpoint.

A sweep keeps a copy of each origin, so that its jobs start alike whatever happens to the run that
it came from. The copy of a checkpoint is laid out as a run folder, and can be used as one.
"""

from __future__ import annotations

import filecmp
import hashlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from harness.store.schema import Config
from harness.system.files import atomic_dir

ORIGINS_FOLDER = ".origins"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_NAME_LENGTH = 12


def origin_of(config: Config) -> str | None:
    """Return the path that a run's first weights come from, if it has one."""
    parent = config.get("parent") or {}
    origin: str | None = parent.get("checkpoint") or config.get("init_from")
    return origin


def adapter_file(origin: Path) -> Path | None:
    """Return the file of weights, if `origin` is an adapter's folder or that file itself."""
    file = origin / ADAPTER_WEIGHTS if origin.is_dir() else origin
    return file if file.name == ADAPTER_WEIGHTS and file.is_file() else None


@dataclass(frozen=True)
class OriginCopy:
    """The copy, in the folder `sweep`, of the file or run that its jobs name as `origin`."""

    sweep: Path
    origin: str

    @property
    def folder(self) -> Path:
        """The folder of the copy. It is there whole, or not at all."""
        name = hashlib.sha256(os.fsencode(self.origin)).hexdigest()[:_NAME_LENGTH]
        return self.sweep / ORIGINS_FOLDER / name

    @property
    def file(self) -> Path | None:
        """The copied checkpoint or file of weights, or None if there is no copy."""
        return next(filter(Path.is_file, self.folder.glob("checkpoints/*")), None)

    def write(self, file: Path, is_of_a_run: bool, shards: str | None = None) -> None:
        """Copy `file`. Of a run's checkpoint, also copy its `shards` and what the run keeps once.

        The folders with tensors are hard links where that is possible. Checksums guard those.
        """
        run = file.parent.parent
        with atomic_dir(self.folder) as folder:
            (folder / "checkpoints").mkdir()
            shutil.copy2(file, folder / "checkpoints" / file.name)
            if shards:
                target = folder / "checkpoints" / shards
                shutil.copytree(file.with_name(shards), target, copy_function=_link_or_copy)
            if not is_of_a_run:
                return
            if (run / "base").is_dir():
                shutil.copytree(run / "base", folder / "base", copy_function=_link_or_copy)
            for name in ("config.yaml", "launch.json", "steps.csv", "evals.csv"):
                if (run / name).is_file():
                    shutil.copyfile(run / name, folder / name)

    def latest_original(self) -> Path | None:
        """Return the file that `origin` stands for today, or None if there is none."""
        path = adapter_file(Path(self.origin)) or Path(self.origin)
        if not path.is_dir():
            return path if path.is_file() else None
        checkpoints = path if path.name == "checkpoints" else path / "checkpoints"
        return max(checkpoints.glob("step-*.pt"), default=None)

    def is_outdated(self) -> bool:
        """Return whether there is a copy, and the origin has since changed or gone."""
        copy = self.file
        if copy is None:
            return False
        original = self.latest_original()
        try:
            return original is None or not filecmp.cmp(original, copy)
        except OSError:  # its run has just pruned it
            return True


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or one without hard links
        shutil.copyfile(source, target)
