"""A run's `base/` folder: what its model was made from, and its frozen weights, stored once."""

from __future__ import annotations

import os
import shutil
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from harness.errors import InputError, RunError
from harness.models.pretrained import Pretrained
from harness.store.schema import State
from harness.system.files import atomic_dir
from harness.system.nested import map_nested

_MARK = "base:"
"""In a checkpoint, a string that begins so stands for the stored tensor with that checksum."""
_FROZEN, _OURS = "frozen.safetensors", ".harness"

AnyState = TypeVar("AnyState", bound=State)


class Base:
    """A tensor is known by its content, so one that does change is saved in the checkpoint."""

    def __init__(self, run: Path) -> None:
        self.path = run / "base"
        self._stored: set[str] = set()

    def keep(
        self, option: Pretrained, model: nn.Module, anew: bool, donors: Iterable[Path]
    ) -> None:
        """Write what is missing. The weights are a hard link, if a run in `donors` has them."""
        if self.path.exists() and not (self.path / _OURS).exists():
            raise InputError(
                self.path, "is not a run's, and would be overwritten. Use another folder"
            )
        frozen = self.path / _FROZEN
        if anew or not self.path.exists() or (option.stores_frozen_once and not frozen.exists()):
            with atomic_dir(self.path) as partial:
                (partial / _OURS).touch()
                option.describe(partial)
                if option.stores_frozen_once:
                    tensors = {
                        _name(p): p.detach() for p in model.parameters() if not p.requires_grad
                    }
                    _store(tensors, partial / _FROZEN, (run / "base" / _FROZEN for run in donors))
                shutil.rmtree(self.path, ignore_errors=True)
        if frozen.exists():
            with safe_open(frozen, "pt") as file:
                self._stored = set(file.keys())

    def stripped(self, state: AnyState) -> AnyState:
        kinds = {name.rpartition("-")[0] for name in self._stored}
        names: dict[object, str] = {}

        def mark(tensor: Tensor) -> Tensor | str:
            if (place := (tensor.data_ptr(), tensor.stride(), _kind(tensor))) not in names:
                names[place] = _name(tensor)
            return _MARK + names[place] if names[place] in self._stored else tensor

        def may_be_stored(value: Any) -> bool:
            return (
                isinstance(value, Tensor)
                and value.layout == torch.strided
                and _kind(value) in kinds
            )

        return _changed(state, mark, may_be_stored) if kinds else state

    def filled(self, state: AnyState, model: nn.Module | None = None) -> AnyState:
        """With each tensor in its place. If the file is lost, a fresh model may have them."""
        found: dict[str, Tensor] = {}

        def fetch(mark: str) -> Tensor:
            name, file = mark.removeprefix(_MARK), self.path / _FROZEN
            if not found and model is not None and not file.exists():
                found.update((_name(p), p.detach()) for p in model.parameters())
            if name not in found:
                with suppress(OSError, SafetensorError), safe_open(file, "pt") as stored:
                    if _name(tensor := stored.get_tensor(name)) == name:
                        found[name] = tensor
            if name not in found:
                advice = (
                    "Remove it, and they are loaded by name again"
                    if file.exists()
                    else "Put it back"
                )
                raise InputError(
                    file, f"should hold the run's frozen weights, and is lost or damaged. {advice}"
                )
            return found[name]

        whole = _changed(state, fetch, is_mark)
        # A hook changes its own in place.
        return (
            replace(whole, hooks=map_nested(state.hooks, lambda mark: fetch(mark).clone(), is_mark))
            if found
            else state
        )


def is_mark(value: object) -> bool:
    return isinstance(value, str) and value.startswith(f"{_MARK}torch.")


def _changed(
    state: AnyState, change: Callable[[Any], Any], wanted: Callable[[Any], bool]
) -> AnyState:
    parts = {key: getattr(state, key) for key in ("model", "evaluated_model", "hooks")}
    return replace(state, **map_nested(parts, change, wanted))


def _kind(tensor: Tensor) -> str:
    return f"{tensor.dtype}-{'x'.join(map(str, tensor.shape))}"


def _name(tensor: Tensor) -> str:
    """Two checksums, since 32 bits could collide among a large model's tensors."""
    content = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
    return f"{_kind(tensor)}-{zlib.crc32(content):08x}{zlib.adler32(content):08x}"


def _store(tensors: dict[str, Tensor], file: Path, donors: Iterable[Path]) -> None:
    for donor in donors:
        with suppress(OSError, SafetensorError), safe_open(donor, "pt") as theirs:
            if set(theirs.keys()) == set(tensors) and all(
                _name(theirs.get_tensor(n)) == n for n in tensors
            ):
                os.link(donor, file)
                return
    try:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, file)
    except SafetensorError as error:
        raise RunError(f"could not write {file}: {error}") from error
