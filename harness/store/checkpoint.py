"""Checkpoint files: written atomically, verified when read, pruned only after a save."""

from __future__ import annotations

import logging
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from harness.errors import InputError
from harness.store.schema import (
    Checkpoint,
    Cost,
    Damaged,
    DataInfo,
    Evaluations,
    Flags,
    refuse_newer,
)
from harness.system.files import replacing

_NESTED = {"progress": Evaluations, "cost": Cost, "data": DataInfo, "flags": Flags}

log = logging.getLogger(__name__)


def write(path: Path, state: Checkpoint, check: bool = False) -> None:
    """`check` also makes sure that the state holds nothing that `read` would refuse."""
    nested = {key: asdict(getattr(state, key)) for key in _NESTED if getattr(state, key)}
    with replacing(path, "w+b") as file:
        try:
            torch.save(vars(state) | nested, file)
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):  # torch hides a full disk behind its own
                raise error.__context__ from None
            raise
        if check:
            file.seek(0)
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(file):
                raise InputError(
                    "state_dict",
                    "a hook, task, stream or optimizer saves "
                    f"{', '.join(sorted(unsafe))}, which could not "
                    "be loaded again. Save only tensors, numbers, strings, lists and dicts",
                )


def read(path: Path) -> Checkpoint:
    content = load(path)
    if not is_of_a_run(content):
        cause = "is not a checkpoint of a run. To start from bare weights, use init_from="
        raise InputError(path, cause)
    try:
        nested = {k: kind(**content[k]) for k, kind in _NESTED.items() if content.get(k)}
        return Checkpoint(**content | nested)
    except (KeyError, TypeError) as error:
        raise Damaged(path, f"is not as it was written ({error})") from error


def is_of_a_run(content: Mapping[str, Any]) -> bool:
    return {"format", "config"} <= content.keys()


def load(path: Path) -> dict[str, Any]:
    """Whatever plain data the file holds, once its checksums are verified."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        # torch.load doesn't verify the archive's checksums, and reads an entry that is flagged
        # as a folder as uninitialised memory.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() or any(entry.external_attr & 0x10 for entry in archive.infolist()):
                raise ValueError("a checksum does not match")
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(path, str(error.strerror)) from error
    except pickle.UnpicklingError as error:
        raise InputError(
            path, "holds code or objects, and only plain weights are loaded"
        ) from error
    except MemoryError:
        raise
    except Exception as error:
        raise Damaged(path, f"is damaged or not a checkpoint ({error})") from error
    if not isinstance(state, dict):
        raise InputError(path, "is not a checkpoint")
    refuse_newer(path, state.get("format"))
    return state


class Checkpoints:
    """A run's `checkpoints/` folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._checked = False

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}.pt"

    def steps(self) -> list[int]:
        names = (path.stem.removeprefix("step-") for path in self.folder.glob("step-*.pt"))
        return sorted(int(name) for name in names if name.isdigit())

    def save(self, state: Checkpoint) -> None:
        self.folder.mkdir(exist_ok=True)
        write(self.path(state.step), state, check=not self._checked)
        self._checked = True

    def prune(self, keep: int, best: int | None) -> None:
        for step in self.steps()[:-keep]:
            if step != best:
                self.path(step).unlink()

    def newest(self) -> Checkpoint | None:
        """The newest whole checkpoint, or None if there is none at all."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return read(self.path(step))
            except Damaged as error:
                log.warning("%s. Passing over it", error)
        if steps:
            raise InputError(self.folder, "every checkpoint is damaged. Remove them to start over")
        return None

    def set_aside_after(self, step: int) -> None:
        """Rename what `newest` passed over, and remove what a kill left half written."""
        for partial in self.folder.glob(".step-*.partial"):
            partial.unlink()
        for later in self.steps():
            if later > step:
                self.path(later).replace(self.path(later).with_suffix(".damaged"))
