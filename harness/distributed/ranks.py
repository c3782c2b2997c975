"""Join the other ranks that torchrun or srun has started."""

from __future__ import annotations

import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from harness.distributed.world import DistributedWorld
from harness.engine.world import World
from harness.errors import FullKeyError, RunError, describe_error
from harness.system.process import rank_count
from harness.system.tensors import choose_device

_LONGEST_QUOTE = 300
_POLL_SECONDS = 0.02


@contextmanager
def init_distributed(device_name: str, slot: int = 0) -> Iterator[World]:
    """Yield this process's world, and afterwards destroy any process group that was made for it.

    `slot` chooses the GPU of a process that has no other ranks.
    """
    if rank_count() == 1:
        yield World(choose_device(device_name, slot))
        return

    device = _device_of_this_rank(device_name)
    with ExitStack() as cleanup:
        # A script that calls `fit` may have made the default process group itself.
        store = None if dist.is_initialized() else rendezvous_store()
        with _as_connection_error():
            if store is not None:
                backend = "nccl" if device.type == "cuda" else "gloo"
                rank = int(os.environ["RANK"])
                dist.init_process_group(backend, store=store, rank=rank, world_size=rank_count())
                cleanup.callback(dist.destroy_process_group)
            control = dist.new_group(backend="gloo")
        world = DistributedWorld(device, dist.get_rank(), dist.get_world_size(), control)
        if device.type == "cuda":
            refuse_shared_gpus(world.gather(_gpu_identity(device)))
        yield world


def rendezvous_store() -> Any:
    """Return a key-value store that the ranks share, once all of them have called this."""
    store, rank, size = next(rendezvous("env://"))
    return dist.PrefixStore(_fresh_prefix(store, rank, size), store)  # type: ignore[attr-defined]


def refuse_shared_gpus(gpus: list[str]) -> None:
    """Refuse ranks that share a GPU. `gpus` names each rank's."""
    if len(set(gpus)) < len(gpus):
        raise FullKeyError(
            "trainer.device",
            f"{len(gpus)} ranks have only {len(set(gpus))} GPUs, and NCCL needs one for each. "
            "Start fewer, or try them out with trainer.device=cpu",
        )


def _device_of_this_rank(device_name: str) -> torch.device:
    if device_name == "auto" and not torch.cuda.is_available():
        device_name = "cpu"  # MPS has no collectives
    if ":" in device_name and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise FullKeyError("trainer.device", f"every rank would share {device_name}: write cuda")
    return choose_device(device_name, int(os.environ.get("LOCAL_RANK", 0)))


def _gpu_identity(device: torch.device) -> str:
    """Return a name for the GPU. Its index won't do: SLURM may show each task its own as 0."""
    return f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}"


@contextmanager
def _as_connection_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = describe_error(error)[:_LONGEST_QUOTE]
        raise RunError(
            f"the ranks could not connect ({cause}). If a node's name resolves to "
            "loopback, set GLOO_SOCKET_IFNAME to the interface that joins the nodes, such as eth0"
        ) from error


def _fresh_prefix(store: Any, rank: int, size: int) -> str:
    """Agree on a prefix of the store's keys that only the ranks now alive have seen.

    torchrun keeps its store through a restart, so a rank that came back first would read the
    address of a dead one. Its restart count won't do as a prefix, since agents count differently.
    So each rank asks under a random name, and rank 0 answers until all have taken its prefix.
    """
    if rank != 0:
        request = uuid.uuid4().hex
        store.set(f"harness/asks/{rank}", request)
        prefix: str = store.get(f"harness/answer/{request}").decode()
        store.add(f"{prefix}/taken", 1)
        return prefix

    prefix = uuid.uuid4().hex
    request_keys = [f"harness/asks/{other}" for other in range(1, size)]
    while store.add(f"{prefix}/taken", 0) < size - 1:  # adding 0 reads the counter
        for asked in store.multi_get(request_keys):
            store.set(f"harness/answer/{asked.decode()}", prefix)
        time.sleep(_POLL_SECONDS)
    return prefix
