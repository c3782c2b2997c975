"""A run's `base/` folder: what its model was made from, and its frozen weights, stored once.

A LoRA run's checkpoints would otherwise each hold the whole pretrained model.
"""

from __future__ import annotations

import os
import shutil
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from harness.errors import InputError, RunError
from harness.store.schema import AnyState, map_state
from harness.system.files import atomic_dir

_PLACEHOLDER = "base:"
"""In a checkpoint, this and a tensor's content name stand for that stored tensor."""
_WEIGHTS_FILE = "frozen.safetensors"
_MARKER_FILE = ".harness"
"""It shows that a `base/` folder is a run's, and not one of the user's."""


class FrozenWeights:
    """Keeps the tensors in `base/` out of a run's checkpoints, and puts them back.

    A tensor is known by its content, so one that does change is saved in the checkpoint.
    """

    def __init__(self, run_folder: Path) -> None:
        self.path = run_folder / "base"
        self._file = self.path / _WEIGHTS_FILE
        self._stored_names: set[str] = set()

    def write(
        self,
        describe: Callable[[Path], None],
        model: nn.Module | None,
        *,
        overwrite: bool,
        other_runs: Iterable[Path],
    ) -> None:
        """Write the folder, unless it is complete already.

        Args:
            describe: Writes the files from which the model can be built with no network.
            model: The model whose frozen parameters to store, or None to store none.
            overwrite: Whether to write even a complete folder again.
            other_runs: If one of these has the same weights, they are a hard link to its file.
        """
        if self.path.exists() and not (self.path / _MARKER_FILE).exists():
            cause = "is not a run's, and would be overwritten. Use another folder"
            raise InputError(self.path, cause)

        lacks_weights = model is not None and not self._file.exists()
        if overwrite or lacks_weights or not self.path.exists():
            with atomic_dir(self.path) as folder:
                (folder / _MARKER_FILE).touch()
                describe(folder)
                if model is not None:
                    _write_weights(model, folder / _WEIGHTS_FILE, other_runs)
                # The new folder is renamed to this path as the block ends, so it must be free.
                shutil.rmtree(self.path, ignore_errors=True)

        if self._file.exists():
            with safe_open(self._file, "pt") as file:
                self._stored_names = set(file.keys())

    def deduplicate(self, state: AnyState) -> AnyState:
        """Return the state with a placeholder for each tensor that `write` has stored."""
        if not self._stored_names:
            return state
        stored_signatures = {name.rpartition("-")[0] for name in self._stored_names}
        names: dict[object, str] = {}  # so that a tied weight is read only once

        def may_be_stored(value: object) -> bool:
            if not isinstance(value, Tensor) or value.layout != torch.strided:
                return False
            return _signature(value) in stored_signatures

        def placeholder_if_stored(tensor: Tensor) -> Tensor | str:
            memory = (tensor.data_ptr(), tensor.stride(), _signature(tensor))
            if memory not in names:
                names[memory] = _content_name(tensor)
            if names[memory] in self._stored_names:
                return _PLACEHOLDER + names[memory]
            return tensor

        parts = ("model", "evaluated_model", "hooks")
        return map_state(state, parts, placeholder_if_stored, may_be_stored)

    def restore(self, state: AnyState, fresh_model: nn.Module | None) -> AnyState:
        """Return the state with a tensor in place of each placeholder.

        If the weights file is lost, the tensors are looked for in `fresh_model`, which then holds
        the published weights. A state that has no placeholders is returned as it is.
        """
        tensors: dict[str, Tensor] = {}

        def fetch(placeholder: str) -> Tensor:
            name = placeholder.removeprefix(_PLACEHOLDER)
            if fresh_model is not None and not tensors and not self._file.exists():
                tensors.update({_content_name(p): p.detach() for p in fresh_model.parameters()})
            if name not in tensors:
                tensors[name] = self._read(name)
            return tensors[name]

        def fetch_copy(placeholder: str) -> Tensor:
            return fetch(placeholder).clone()  # a hook changes its tensors in place

        restored = map_state(state, ("model", "evaluated_model"), fetch, is_placeholder)
        restored = map_state(restored, ("hooks",), fetch_copy, is_placeholder)
        return restored if tensors else state

    def _read(self, name: str) -> Tensor:
        with suppress(OSError, SafetensorError), safe_open(self._file, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
            if _content_name(tensor) == name:
                return tensor
        advice = "Put it back"
        if self._file.exists():
            advice = "Remove it, and they are loaded by name again"
        cause = f"should hold the run's frozen weights, and is lost or damaged. {advice}"
        raise InputError(self._file, cause)


def is_placeholder(value: object) -> bool:
    """Return whether a value in a checkpoint stands for a tensor in `base/`."""
    return isinstance(value, str) and value.startswith(f"{_PLACEHOLDER}torch.")


def _signature(tensor: Tensor) -> str:
    """Return a tensor's type and shape, as in `torch.float32-768x3072`."""
    shape = "x".join(str(size) for size in tensor.shape)
    return f"{tensor.dtype}-{shape}"


def _content_name(tensor: Tensor) -> str:
    """Return the signature and two checksums, since 32 bits could collide in a large model."""
    flat = tensor.detach().cpu().contiguous().reshape(-1)
    content = flat.view(torch.uint8).numpy().data
    return f"{_signature(tensor)}-{zlib.crc32(content):08x}{zlib.adler32(content):08x}"


def _write_weights(model: nn.Module, file: Path, other_runs: Iterable[Path]) -> None:
    tensors = {_content_name(p): p.detach() for p in model.parameters() if not p.requires_grad}
    for run_folder in other_runs:
        candidate = run_folder / "base" / _WEIGHTS_FILE
        with suppress(OSError, SafetensorError):
            if _holds_exactly(candidate, set(tensors)):
                os.link(candidate, file)
                return
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)
    except SafetensorError as error:
        raise RunError(f"could not write {file}: {error}") from error


def _holds_exactly(path: Path, names: set[str]) -> bool:
    """Return whether the file has these tensors and no others, and none of them is damaged."""
    with safe_open(path, "pt") as file:
        if set(file.keys()) != names:
            return False
        return all(_content_name(file.get_tensor(name)) == name for name in names)
