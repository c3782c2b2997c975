"""Checkpoint files: written atomically, verified when read, pruned only after a save."""

from __future__ import annotations

import io
import logging
import pickle
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from harness.errors import FullKeyError, InputError, describe_error
from harness.store.schema import (
    Checkpoint,
    Cost,
    Damaged,
    DataInfo,
    Evaluations,
    Flags,
    refuse_newer,
    with_defaults_format,
)
from harness.store.secrets import withhold_secrets
from harness.system.files import atomic_write
from harness.system.nested import map_nested, named_leaves

log = logging.getLogger(__name__)

_DATACLASS_FIELDS = {"progress": Evaluations, "cost": Cost, "data": DataInfo, "flags": Flags}
"""These are stored as dicts, so that a checkpoint opens with `weights_only=True`."""
_USERS_PARTS = ("hooks", "task", "optimizer", "tuned", "data_position", "lr")
"""The user's code decides what these hold."""
_BLOCK_BYTES = 2**22
_ZIP_FOLDER_FLAG = 0x10
_LONGEST_QUOTE = 400


def write(path: Path, state: Checkpoint) -> None:
    """Write a checkpoint. It takes its name only once it has been loaded again."""
    content = dict(vars(state))
    content["config"] = withhold_secrets(state.config)
    for key in _DATACLASS_FIELDS:
        if content[key]:
            content[key] = asdict(content[key])
    # NumPy's numbers turn up unasked, as from `np.mean`, and `weights_only` refuses them.
    for key in _USERS_PARTS:
        content[key] = map_nested(content[key], lambda number: number.item(), _is_numpy_number)

    with atomic_write(path, "w+b") as file:
        try:
            torch.save(content, file)
            file.flush()
            # Mapped, so that no second copy of the weights is read.
            torch.load(file.name, map_location="cpu", weights_only=True, mmap=True)
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise _unloadable(content, error) from error
        except RuntimeError as error:
            if isinstance(error.__context__, OSError):  # torch hides a full disk behind its own
                raise error.__context__ from None
            raise


def read(path: Path, mapped: bool = False, verify: bool = True) -> Checkpoint:
    """Read a run's checkpoint. The tensors of one that is `mapped` take memory only once used."""
    content = load(path, mapped, verify)
    if not is_run_checkpoint(content):
        cause = "is not a checkpoint of a run. To start from bare weights, use init_from="
        raise InputError(path, cause)
    try:
        for key, dataclass_type in _DATACLASS_FIELDS.items():
            if content.get(key):
                content[key] = dataclass_type(**content[key])
        content["config"] = with_defaults_format(content["config"], content["format"])
        state = Checkpoint(**content)
    except (KeyError, TypeError) as error:
        raise Damaged(path, f"is not as it was written ({error})") from error
    if state.shards and verify:
        _verify_shards(path, state.shards)
    return state


def load(path: Path, mapped: bool = False, verify: bool = True) -> dict[str, Any]:
    """Return whatever plain data a torch or safetensors file holds. No code in it is run."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        _check_archive(path, verify)
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(path, str(error.strerror)) from error
    except pickle.UnpicklingError as error:
        cause = "holds code or objects, and only plain weights are loaded"
        raise InputError(path, cause) from error
    except MemoryError:
        raise
    except Exception as error:  # a damaged file can make the reader raise nearly anything
        raise Damaged(path, f"is damaged or not a checkpoint ({error})") from error
    if not isinstance(content, dict):
        raise InputError(path, "is not a checkpoint")
    refuse_newer(path, content.get("format"))
    return content


def is_run_checkpoint(content: Mapping[str, Any]) -> bool:
    """Return whether a file's content is a run's checkpoint, and not bare weights."""
    return "format" in content and "config" in content


def file_checksums(files: Iterable[Path]) -> dict[str, int]:
    """Return the CRC-32 of each file, by its name."""
    checksums = {}
    for path in files:
        checksum = 0
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                checksum = zlib.crc32(block, checksum)
        checksums[path.name] = checksum
    return checksums


class Checkpoints:
    """A run's `checkpoints/` folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        """Return the file of the checkpoint after that many updates."""
        return self.folder / f"step-{step:08d}.pt"

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, in order."""
        numbers = [path.stem.removeprefix("step-") for path in self.folder.glob("step-*.pt")]
        return sorted(int(number) for number in numbers if number.isdigit())

    def save(self, state: Checkpoint) -> None:
        """Write a checkpoint, in place of any other at its step."""
        self.folder.mkdir(exist_ok=True)
        write(self.path(state.step), state)
        self._remove_shards(state.step, spare=state.shards["folder"] if state.shards else None)

    def new_shards_folder(self, step: int) -> Path:
        """Return an unused name for shards, so that an earlier save at this step stays whole."""
        return self.folder / f"step-{step:08d}.{secrets.token_hex(4)}.shards"

    def prune(self, keep: int, spared: Collection[int]) -> None:
        """Remove all checkpoints but the newest `keep`, and those at the `spared` steps."""
        for step in self.steps()[:-keep]:
            if step not in spared:
                self.path(step).unlink()
                self._remove_shards(step)

    def newest(self, mapped: bool = False) -> Checkpoint | None:
        """Return the newest checkpoint that is not damaged, or None if there is none at all."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return read(self.path(step), mapped)
            except Damaged as error:
                log.warning("%s. Passing over it", error)
        if steps:
            raise InputError(self.folder, "every checkpoint is damaged. Remove them to start over")
        return None

    def peek(self) -> Checkpoint | None:
        """Return the newest checkpoint that opens, quickly: only its tensors go unverified."""
        for step in reversed(self.steps()):
            with suppress(InputError):
                return read(self.path(step), mapped=True, verify=False)
        return None

    def set_aside_after(self, step: int) -> None:
        """Rename what `newest` passed over, and remove what a kill left half written."""
        for half_written in self.folder.glob(".step-*.partial"):
            half_written.unlink()
        for later in self.steps():
            if later > step:
                self.path(later).replace(self.path(later).with_suffix(".damaged"))
        for shards in self.folder.glob("step-*.shards"):
            file = self.folder / f"{shards.name.partition('.')[0]}.pt"
            if not (file.exists() or file.with_suffix(".damaged").exists()):
                shutil.rmtree(shards)

    def _remove_shards(self, step: int, spare: str | None = None) -> None:
        for shards in self.folder.glob(f"step-{step:08d}.*.shards"):
            if shards.name != spare:
                shutil.rmtree(shards)


def _is_numpy_number(value: object) -> bool:
    return isinstance(value, np.number | np.bool_)


def _unloadable(content: Mapping[str, Any], error: Exception) -> InputError:
    """Return the error that names the first value in a checkpoint that could not be loaded."""
    owners = {f"hooks.{name}": state for name, state in content["hooks"].items()}
    owners.update(task=content["task"], optimizer=content["optimizer"], model=content["model"])
    owners["data.train"] = content["data_position"]
    advice = "Save only tensors, numbers, strings, lists and dicts. Earlier checkpoints are kept"
    for owner, state in owners.items():
        for name, value in named_leaves(state, "state"):
            if not isinstance(value, torch.Tensor) and not _can_be_loaded(value):
                kind = f"{type(value).__module__}.{type(value).__qualname__}"
                cause = f"saves a {kind} as {name}, which could not be loaded again"
                return FullKeyError(owner, f"{cause}. {advice}")
    cause = f"could not be loaded again ({describe_error(error)[-_LONGEST_QUOTE:]})"
    return FullKeyError("state_dict", f"{cause}. {advice}")


def _can_be_loaded(value: object) -> bool:
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        buffer.seek(0)
        torch.load(buffer, weights_only=True)
    except Exception:
        return False
    return True


def _check_archive(path: Path, verify: bool) -> None:
    """Catch the damage that `torch.load` misses.

    It doesn't verify the archive's checksums, and it reads an entry that is flagged as a folder
    as uninitialised memory.
    """
    with zipfile.ZipFile(path) as archive:
        has_bad_checksum = verify and archive.testzip()
        if not verify:  # reading an entry checks it, and this one holds all but the tensors
            archive.read(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
        has_folder = any(entry.external_attr & _ZIP_FOLDER_FLAG for entry in archive.infolist())
    if has_bad_checksum or has_folder:
        raise ValueError("a checksum does not match")


def _verify_shards(path: Path, shards: Mapping[str, Any]) -> None:
    folder = path.with_name(shards["folder"])
    files = [folder / name for name in shards["checksums"]]
    if file_checksums(file for file in files if file.is_file()) != shards["checksums"]:
        raise Damaged(path, f"its tensors, in {folder.name}, are missing or damaged")
