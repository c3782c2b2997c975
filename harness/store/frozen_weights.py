"""A run's `base/` folder: what its model was made from, and its frozen weights, stored once.

A LoRA run's checkpoints would otherwise each hold the whole pretrained model.
"""

from __future__ import annotations

import copy
import os
import shutil
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from harness.errors import InputError, RunError
from harness.store.schema import AnyState, map_state
from harness.system.copy_on_write import is_unwritten, memory_key, watch_for_writes
from harness.system.files import atomic_dir

_PLACEHOLDER = "base:"
"""In a checkpoint, this and a tensor's content name stand for that stored tensor."""
_WEIGHTS_FILE = "frozen.safetensors"
_MARKER_FILE = ".harness"
"""It shows that a `base/` folder is a run's, and not one of the user's."""
_BLOCK_BYTES = 2**22


class FrozenWeights:
    """Keeps the tensors in `base/` out of a run's checkpoints, and puts them back.

    A tensor is known by its content, so one that does change is saved in the checkpoint. A frozen
    weight's content is read once. A save reads it again only if something may have written to it.
    """

    def __init__(self, run_folder: Path) -> None:
        self.path = run_folder / "base"
        self._file = self.path / _WEIGHTS_FILE
        self._stored_names: set[str] = set()
        self._watched: dict[Tensor, tuple[Hashable, str]] = {}
        """The memory and the content name that each frozen weight had when it was read."""

    def write(
        self,
        describe: Callable[[Path], None],
        model: nn.Module | None,
        *,
        overwrite: bool,
        other_runs: Iterable[Path],
    ) -> None:
        """Write the folder, unless it is complete already, and watch the frozen weights.

        Args:
            describe: Writes the files from which the model can be built with no network.
            model: The model whose frozen parameters to store, or None to store none.
            overwrite: Whether to write even a complete folder again.
            other_runs: If one of these has the same weights, they are a hard link to its file.
        """
        if self.path.exists() and not (self.path / _MARKER_FILE).exists():
            cause = "is not a run's, and would be overwritten. Use another folder"
            raise InputError(self.path, cause)

        names = {weight: _content_name(weight) for weight in _frozen_weights(model)}
        lacks_weights = model is not None and not self._file.exists()
        if overwrite or lacks_weights or not self.path.exists():
            with atomic_dir(self.path) as folder:
                (folder / _MARKER_FILE).touch()
                describe(folder)
                if model is not None:
                    _write_weights(names, folder / _WEIGHTS_FILE, other_runs)
                # The new folder is renamed to this path as the block ends, so it must be free.
                shutil.rmtree(self.path, ignore_errors=True)

        if self._file.exists():
            with safe_open(self._file, "pt") as file:
                self._stored_names = set(file.keys())
        watch_frozen_weights(model)  # only now, since safetensors asks for write access
        self._watched = {weight: (memory_key(weight), name) for weight, name in names.items()}

    def deduplicate(self, state: AnyState) -> AnyState:
        """Return the state with a placeholder for each tensor that `write` has stored."""
        if not self._stored_names:
            return state
        stored_signatures = {name.rpartition("-")[0] for name in self._stored_names}
        names = self._unchanged_names()  # it gains the others, so a tied weight is read only once

        def may_be_stored(value: object) -> bool:
            if not isinstance(value, Tensor) or value.layout != torch.strided:
                return False
            return _signature(value) in stored_signatures

        def placeholder_if_stored(tensor: Tensor) -> Tensor | str:
            memory = memory_key(tensor)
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
        if fresh_model is not None and self._watched:
            state = self._with_weights_in_place(state, fresh_model)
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

    def _with_weights_in_place(self, state: AnyState, model: nn.Module) -> AnyState:
        """Put in each weight that the model has already, which loading then leaves unwritten."""
        names = self._unchanged_names()
        weights = copy.copy(state.model)
        for key, weight in model.named_parameters(remove_duplicate=False):
            stored: object = weights.get(key)
            name = names.get(memory_key(weight))
            if name and is_placeholder(stored) and stored == _PLACEHOLDER + name:
                weights[key] = weight.detach()
        return replace(state, model=weights)

    def _unchanged_names(self) -> dict[Hashable, str]:
        """Return the content name of each weight that is as it was read, by its memory."""
        names = {}
        for weight, (memory, name) in self._watched.items():
            if is_unwritten(weight) and memory_key(weight) == memory:
                names[memory] = name
        return names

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


def watch_frozen_weights(model: nn.Module | None) -> None:
    """Have a model's frozen weights left unread and uncopied for as long as nothing writes to them.

    Call it once for a model, before its hooks start.
    """
    for weight in _frozen_weights(model):
        watch_for_writes(weight)


def is_placeholder(value: object) -> bool:
    """Return whether a value in a checkpoint stands for a tensor in `base/`."""
    return isinstance(value, str) and value.startswith(f"{_PLACEHOLDER}torch.")


def _frozen_weights(model: nn.Module | None) -> list[Tensor]:
    if model is None:
        return []
    return [parameter for parameter in model.parameters() if not parameter.requires_grad]


def _signature(tensor: Tensor) -> str:
    """Return a tensor's type and shape, as in `torch.float32-768x3072`."""
    shape = "x".join(str(size) for size in tensor.shape)
    return f"{tensor.dtype}-{shape}"


def _content_name(tensor: Tensor) -> str:
    """Return the signature and two checksums, since 32 bits could collide in a large model."""
    content = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
    crc = zlib.crc32(b"")
    adler = zlib.adler32(b"")
    for block in content.split(_BLOCK_BYTES):
        # A copy, since `numpy()` counts as a write to the tensor that it is called on.
        data = block.to("cpu", copy=True).numpy().data
        crc = zlib.crc32(data, crc)
        adler = zlib.adler32(data, adler)
    return f"{_signature(tensor)}-{crc:08x}{adler:08x}"


def _write_weights(names: Mapping[Tensor, str], file: Path, other_runs: Iterable[Path]) -> None:
    tensors = {name: weight.detach() for weight, name in names.items()}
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
