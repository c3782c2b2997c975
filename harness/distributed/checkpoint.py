"""Write and read the tensors of a sharded run's checkpoint.

They lie in a folder beside the checkpoint file, as torch's distributed checkpoint. In the file
itself, a placeholder `shard:NAME` stands for each of them.
"""

from __future__ import annotations

import pickle
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard, empty

from harness.distributed.fsdp import ShardedExchange
from harness.distributed.metadata import PlainMetadataReader
from harness.distributed.world import DistributedWorld
from harness.errors import InputError, RunError, describe_error
from harness.store.checkpoint import file_checksums
from harness.store.schema import AnyState, State, map_state
from harness.system.nested import map_nested

_PLACEHOLDER = "shard:"
_SHARDED_PARTS = ("model", "optimizer", "hooks")
"""The fields of a state that may hold sharded tensors."""

_Allocate = Callable[[torch.Size, torch.dtype], Tensor]


def write_shards(state: State, folder: Path, world: DistributedWorld) -> State:
    """Have every rank write its shards. Returns the state with placeholders and checksums."""
    tensors: dict[str, Tensor] = {}
    numbers = count()

    def set_aside(tensor: Tensor, name: str | None = None) -> str:
        name = name or str(next(numbers))
        tensors[name] = tensor
        return _PLACEHOLDER + name

    # Weights go by their own names, so that other tools can read them. The rest is numbered.
    weights: dict[str, Any] = {}
    for name, value in state.model.items():
        weights[name] = set_aside(value, f"model.{name}") if _is_sharded(value) else value
    state = map_state(replace(state, model=weights), _SHARDED_PARTS, set_aside, _is_sharded)

    try:
        dcp.save(tensors, checkpoint_id=folder, process_group=world.control)  # type: ignore[attr-defined]
    except dcp.CheckpointException as error:  # type: ignore[attr-defined]
        first_failure, _ = next(iter(error.failures.values()))
        raise RunError(f"could not write {folder}: {describe_error(first_failure)}") from error
    return replace(state, shards={"folder": folder.name, "checksums": _checksums(folder, world)})


def read_unsharded(state: AnyState, file: Path, parts: Iterable[str] = _SHARDED_PARTS) -> AnyState:
    """Return the checkpoint in `file` with those parts read whole onto the CPU, by this process."""

    def allocate(size: torch.Size, dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype)

    return _read_tensors(state, file, parts, allocate, no_dist=True)


def read_sharded(state: AnyState, file: Path, exchange: ShardedExchange) -> AnyState:
    """Return a checkpoint, sharded or not, with this rank's rows of the weights and moments."""
    world = exchange.world

    def allocate(size: torch.Size, dtype: torch.dtype) -> DTensor:
        return empty(size, dtype=dtype, device_mesh=exchange.mesh, placements=[Shard(0)])

    if state.shards:
        return _read_tensors(state, file, _SHARDED_PARTS, allocate, process_group=world.control)

    def take_local_rows(tensor: Tensor) -> Tensor:
        rows_a_rank = (len(tensor) + world.size - 1) // world.size
        start = world.rank * rows_a_rank
        sharded = allocate(tensor.shape, tensor.dtype)
        sharded.to_local().copy_(tensor[start : start + rows_a_rank])
        return sharded

    def is_moment(value: object) -> bool:
        return isinstance(value, Tensor) and value.ndim > 0  # a step count has no rows

    current = exchange.model.state_dict()
    weights = {}
    for name, value in state.model.items():
        weights[name] = take_local_rows(value) if _is_sharded(current.get(name)) else value
    moments = map_nested(state.optimizer["state"], take_local_rows, is_moment)
    return replace(state, model=weights, optimizer=state.optimizer | {"state": moments})


def _checksums(folder: Path, world: DistributedWorld) -> dict[str, int]:
    """Return the checksums of all the files. Each rank reads only those that it wrote."""
    files = list(folder.glob(f"__{world.rank}_*"))
    if world.rank == 0:
        files.append(folder / ".metadata")
    checksums: dict[str, int] = {}
    for rank_checksums in world.gather(file_checksums(files)):
        checksums.update(rank_checksums)
    return checksums


def _read_tensors(
    state: AnyState, file: Path, parts: Iterable[str], allocate: _Allocate, **load_options: Any
) -> AnyState:
    """Replace each placeholder by an empty tensor, and have torch fill those in place."""
    if not state.shards:
        return state
    folder = file.with_name(state.shards["folder"])
    reader = PlainMetadataReader(folder)
    try:
        metadata: Any = reader.read_metadata().state_dict_metadata
    except pickle.UnpicklingError as error:
        cause = f"holds code or objects ({error}), and only plain weights are loaded"
        raise InputError(folder, cause) from error
    tensors: dict[str, Tensor] = {}

    def is_placeholder(value: object) -> bool:
        if not (isinstance(value, str) and value.startswith(_PLACEHOLDER)):
            return False
        return value.removeprefix(_PLACEHOLDER) in metadata

    def allocate_for(placeholder: str) -> Tensor:
        name = placeholder.removeprefix(_PLACEHOLDER)
        if name not in tensors:
            tensors[name] = allocate(metadata[name].size, metadata[name].properties.dtype)
        return tensors[name]

    state = map_state(state, parts, allocate_for, is_placeholder)
    with warnings.catch_warnings(action="ignore"):  # that it is loading in one process
        dcp.load(tensors, storage_reader=reader, **load_options)  # type: ignore[attr-defined]
    return replace(state, shards=None)


def _is_sharded(value: object) -> bool:
    return isinstance(value, DTensor)
