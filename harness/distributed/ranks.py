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

from harness.engine.world import World
from harness.errors import FullKeyError, RunError, describe_error
from harness.system.process import rank_count
from harness.system.tensors import choose_device


@contextmanager
def init_distributed(device_name: str, slot: int = 0) -> Iterator[World]:
    """`slot` chooses the GPU of a process that has no other ranks."""
    if rank_count() == 1:
        yield World(choose_device(device_name, slot))
        return
    if device_name == "auto" and not torch.cuda.is_available():
        device_name = "cpu"  # MPS has no collectives
    if ":" in device_name and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise FullKeyError("trainer.device", f"every rank would share {device_name}: write cuda")
    device, rank = (
        choose_device(device_name, int(os.environ.get("LOCAL_RANK", 0))),
        int(os.environ["RANK"]),
    )
    with ExitStack() as groups:
        store = None if dist.is_initialized() else rendezvous_store()
        with _over_an_interface():
            if store is not None:
                backend = "nccl" if device.type == "cuda" else "gloo"
                dist.init_process_group(backend, store=store, rank=rank, world_size=rank_count())
                groups.callback(dist.destroy_process_group)
            control = dist.new_group(backend="gloo")
        world = World(device, dist.get_rank(), dist.get_world_size(), control)
        if device.type == "cuda":
            refuse_shared_gpus(world.gather(_gpu_of(device)))
        yield world


def rendezvous_store() -> Any:
    """A store that the ranks share, once all have called this."""
    return _unused_part(*next(rendezvous("env://")))


def refuse_shared_gpus(gpus: list[str]) -> None:
    if len(set(gpus)) < len(gpus):
        raise FullKeyError(
            "trainer.device",
            f"{len(gpus)} ranks have only {len(set(gpus))} GPUs, and NCCL needs one for each. "
            "Start fewer, or try them out with trainer.device=cpu",
        )


def _gpu_of(device: torch.device) -> str:
    """Not its index: SLURM may show each task its own GPU as the first."""
    return f"{socket.gethostname()} {torch.cuda.get_device_properties(device).uuid}"


@contextmanager
def _over_an_interface() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunError(
            f"the ranks could not connect ({describe_error(error)[:300]}). If a node's name resolves to "
            "loopback, set GLOO_SOCKET_IFNAME to the interface that joins the nodes, such as eth0"
        ) from error


def _unused_part(store: Any, rank: int, size: int) -> Any:
    """A prefix of the store that only the ranks now alive have seen.

    torchrun keeps its store through a restart, so a rank that came back first would read the
    address of a dead one. Its restart count won't do as a prefix, since agents count differently.
    So each rank asks under a random name, and rank 0 answers until all have taken its own.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"harness/asks/{rank}", name)
        name = store.get(f"harness/answer/{name}").decode()
        store.add(f"{name}/taken", 1)
    else:
        while store.add(f"{name}/taken", 0) < size - 1:
            for asked in store.multi_get([f"harness/asks/{other}" for other in range(1, size)]):
                store.set(f"harness/answer/{asked.decode()}", name)
            time.sleep(0.02)
    return dist.PrefixStore(name, store)  # type: ignore[attr-defined]
