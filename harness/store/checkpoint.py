"""Checkpoint files: written atomically, verified when read, pruned only after a save."""

from __future__ import annotations

import logging
import pickle
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict
from functools import partial, reduce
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
from harness.system.files import atomic_write

_NESTED = {"progress": Evaluations, "cost": Cost, "data": DataInfo, "flags": Flags}

log = logging.getLogger(__name__)


def write(path: Path, state: Checkpoint, check: bool = False) -> None:
    """`check` also makes sure that the state holds nothing that `read` would refuse."""
    nested = {key: asdict(getattr(state, key)) for key in _NESTED if getattr(state, key)}
    with atomic_write(path, "w+b") as file:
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


def read(path: Path, mapped: bool = False, verify: bool = True) -> Checkpoint:
    """The tensors of one that is `mapped` take memory only once they are used."""
    content = load(path, mapped, verify)
    if not is_of_a_run(content):
        cause = "is not a checkpoint of a run. To start from bare weights, use init_from="
        raise InputError(path, cause)
    try:
        nested = {k: kind(**content[k]) for k, kind in _NESTED.items() if content.get(k)}
        state = Checkpoint(**content | nested)
    except (KeyError, TypeError) as error:
        raise Damaged(path, f"is not as it was written ({error})") from error
    if state.shards and verify:
        folder, sums = path.with_name(state.shards["folder"]), state.shards["checksums"]
        if checksums(file for name in sums if (file := folder / name).is_file()) != sums:
            raise Damaged(path, f"its tensors, in {folder.name}, are missing or damaged")
    return state


def checksums(files: Iterable[Path]) -> dict[str, int]:
    found = {}
    for path in files:
        with path.open("rb") as file:
            blocks = iter(partial(file.read, 2**22), b"")
            found[path.name] = reduce(lambda crc, block: zlib.crc32(block, crc), blocks, 0)
    return found


def is_of_a_run(content: Mapping[str, Any]) -> bool:
    return {"format", "config"} <= content.keys()


def load(path: Path, mapped: bool = False, verify: bool = True) -> dict[str, Any]:
    """Whatever plain data the file holds, once its checksums are verified."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        # torch.load doesn't verify the archive's checksums, and reads an entry that is flagged
        # as a folder as uninitialised memory.
        with zipfile.ZipFile(path) as archive:
            if (verify and archive.testzip()) or any(
                entry.external_attr & 0x10 for entry in archive.infolist()
            ):
                raise ValueError("a checksum does not match")
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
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
        self._remove_shards(state.step, but=state.shards and state.shards["folder"])

    def new_shards(self, step: int) -> Path:
        """Under a name of their own, so that those of an earlier save at this step stay whole."""
        return self.folder / f"step-{step:08d}.{secrets.token_hex(4)}.shards"

    def prune(self, keep: int, spared: Collection[int]) -> None:
        for step in self.steps()[:-keep]:
            if step not in spared:
                self.path(step).unlink()
                self._remove_shards(step)

    def newest(self, mapped: bool = False) -> Checkpoint | None:
        """The newest whole checkpoint, or None if there is none at all."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return read(self.path(step), mapped)
            except Damaged as error:
                log.warning("%s. Passing over it", error)
        if steps:
            raise InputError(self.folder, "every checkpoint is damaged. Remove them to start over")
        return None

    def set_aside_after(self, step: int) -> None:
        """Rename what `newest` passed over, and remove what a kill left half written."""
        for half in self.folder.glob(".step-*.partial"):
            half.unlink()
        for later in self.steps():
            if later > step:
                self.path(later).replace(self.path(later).with_suffix(".damaged"))
        for shards in self.folder.glob("step-*.shards"):
            file = self.folder / f"{shards.name.partition('.')[0]}.pt"
            if not (file.exists() or file.with_suffix(".damaged").exists()):
                shutil.rmtree(shards)

    def _remove_shards(self, step: int, but: object = None) -> None:
        for shards in self.folder.glob(f"step-{step:08d}.*.shards"):
            if shards.name != but:
                shutil.rmtree(shards)
