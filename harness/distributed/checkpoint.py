"""The tensors of a sharded run's checkpoint, which lie in torch's distributed checkpoint."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, empty

from harness.engine.world import World
from harness.errors import RunError, describe_error
from harness.store.checkpoint import checksums
from harness.store.schema import State
from harness.system.nested import map_nested

_MARK = "shard:"
"""In a checkpoint, a string that begins so stands for the tensor of that name in its shards."""
_PARTS = ("model", "optimizer", "hooks")

AnyState = TypeVar("AnyState", bound=State)


def written(state: State, folder: Path, world: World) -> State:
    """Every rank writes its own part. Returns the state with marks and the files' checksums."""
    tensors: dict[str, Tensor] = {}
    numbers = count()

    def mark(tensor: Tensor, name: str | None = None) -> str:
        tensors[name := name or str(next(numbers))] = tensor
        return _MARK + name

    weights: dict[str, Any] = {
        k: mark(v, f"model.{k}") if _is_sharded(v) else v for k, v in state.model.items()
    }
    state = _changed(replace(state, model=weights), _PARTS, mark, _is_sharded)
    try:
        dcp.save(tensors, checkpoint_id=folder, process_group=world.control)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        cause = describe_error(next(iter(error.failures.values()))[0])
        raise RunError(f"could not write {folder}: {cause}") from error
    own = [*folder.glob(f"__{world.rank}_*"), *[folder / ".metadata"] * (not world.rank)]
    sums = {name: value for rank in world.gather(checksums(own)) for name, value in rank.items()}
    return replace(state, shards={"folder": folder.name, "checksums": sums})


def read_unsharded(state: AnyState, file: Path, parts: Iterable[str] = _PARTS) -> AnyState:
    """With those parts of the checkpoint in `file` read by this process alone, onto the CPU."""
    return _read(
        state, file, parts, lambda size, dtype: torch.empty(size, dtype=dtype), no_dist=True
    )


def divided(
    state: AnyState, file: Path, model: torch.nn.Module, mesh: DeviceMesh, world: World
) -> AnyState:
    """With only this rank's rows of the weights and moments, however they were saved."""

    def blank(size: torch.Size, dtype: torch.dtype) -> DTensor:
        return empty(size, dtype=dtype, device_mesh=mesh, placements=[Shard(0)])

    def own_rows(tensor: Tensor) -> Tensor:
        own, rows = blank(tensor.shape, tensor.dtype), -(-len(tensor) // world.size)
        own.to_local().copy_(tensor[world.rank * rows :][:rows])
        return own

    if state.shards:
        return _read(state, file, _PARTS, blank, process_group=world.control)
    sharded = {name for name, value in model.state_dict().items() if _is_sharded(value)}
    moments = map_nested(
        state.optimizer["state"], own_rows, lambda v: isinstance(v, Tensor) and v.ndim > 0
    )
    return replace(
        state,
        model={name: own_rows(v) if name in sharded else v for name, v in state.model.items()},
        optimizer=state.optimizer | {"state": moments},
    )


def _read(
    state: AnyState,
    file: Path,
    parts: Iterable[str],
    blank: Callable[[torch.Size, torch.dtype], Tensor],
    **ranks: Any,
) -> AnyState:
    if not state.shards:
        return state
    reader = dcp.FileSystemReader(file.with_name(state.shards["folder"]))  # type: ignore[attr-defined]
    stored: Any = reader.read_metadata().state_dict_metadata
    tensors: dict[str, Tensor] = {}

    def place(mark: str) -> Tensor:
        name = mark.removeprefix(_MARK)
        return tensors.setdefault(name, blank(stored[name].size, stored[name].properties.dtype))

    state = _changed(
        state,
        parts,
        place,
        lambda v: isinstance(v, str) and v.removeprefix(_MARK) in stored and v.startswith(_MARK),
    )
    with warnings.catch_warnings(action="ignore"):  # that it is loading in one process
        dcp.load(tensors, storage_reader=reader, **ranks)  # type: ignore[attr-defined]
    return replace(state, shards=None)


def _changed(
    state: AnyState,
    parts: Iterable[str],
    change: Callable[[Any], Any],
    wanted: Callable[[Any], bool],
) -> AnyState:
    return replace(state, **{key: map_nested(getattr(state, key), change, wanted) for key in parts})


def _is_sharded(value: object) -> bool:
    return isinstance(value, DTensor)
