"""Make the tasks that `srun` starts the ranks of one run, as torchrun would."""

from __future__ import annotations

import os
import socket
import subprocess
from datetime import timedelta
from typing import Any

from harness.errors import RunError, describe_error

_TIMEOUT = timedelta(minutes=5)
_LONGEST_QUOTE = 200
_FIRST_PORT = 10_000
_PORTS = 19_997
"""A prime, so that the steps of neighbouring jobs get different ports."""

_open_stores: list[Any] = []
"""Holds the store, which must last as long as the process."""


def is_srun_task() -> bool:
    """Return whether this is one of several tasks of `srun`, and has no other launcher."""
    has_launcher = "RANK" in os.environ or "SUBMITIT_FOLDER" in os.environ
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not has_launcher


def join_srun_tasks(work: object) -> None:
    """Set torchrun's environment variables, if all the tasks were given the same `work`.

    Tasks that were given different work, such as a seed each, stay runs of their own.
    """
    rank = int(os.environ["SLURM_PROCID"])
    size = int(os.environ["SLURM_STEP_NUM_TASKS"])
    host = _master_host()
    port = _master_port()
    try:
        store = _open_store(host, port, rank, size)
        is_one_run = _all_have_same_work(store, work, rank, size)
    except (OSError, RuntimeError) as error:
        cause = describe_error(error)[:_LONGEST_QUOTE]
        raise RunError(
            f"srun's {size} tasks could not meet at {host}:{port} ({cause}). Set "
            "MASTER_ADDR and MASTER_PORT, or RANK=0 to have each train alone"
        ) from error
    if is_one_run:
        os.environ.update(
            RANK=str(rank),
            WORLD_SIZE=str(size),
            LOCAL_RANK=os.environ["SLURM_LOCALID"],
            MASTER_ADDR=host,
            MASTER_PORT=str(port),
            TORCHELASTIC_USE_AGENT_STORE="True",  # so that rank 0 does not open a second store
            TORCHELASTIC_RUN_ID=f"slurm-{os.environ['SLURM_JOB_ID']}",  # it names the run's folder
        )


def _is_one_node() -> bool:
    return os.environ.get("SLURM_STEP_NUM_NODES") == "1"


def _master_host() -> str:
    if os.environ.get("MASTER_ADDR"):
        return os.environ["MASTER_ADDR"]
    if _is_one_node():
        return "127.0.0.1"
    command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
    return subprocess.check_output(command, text=True).split()[0]


def _master_port() -> int:
    if os.environ.get("MASTER_PORT"):
        return int(os.environ["MASTER_PORT"])
    step = 100 * int(os.environ["SLURM_JOB_ID"]) + int(os.environ.get("SLURM_STEP_ID", 0))
    return _FIRST_PORT + step % _PORTS


def _open_store(host: str, port: int, rank: int, size: int) -> Any:
    """Host the store on rank 0, and connect to it on the others."""
    import torch.distributed as dist

    listener = None
    if rank == 0:  # torch would listen on every interface, even for a job on one node
        interface = host if _is_one_node() else ""
        listener = socket.create_server((interface, port)).detach()
    store = dist.TCPStore(host, port, size, rank == 0, _TIMEOUT, master_listen_fd=listener)  # type: ignore[attr-defined]
    _open_stores.append(store)
    return store


def _all_have_same_work(store: Any, work: object, rank: int, size: int) -> bool:
    store.set(f"work/{rank}", ascii(work))
    all_work = store.multi_get([f"work/{task}" for task in range(size)])
    store.set(f"read/{rank}", "")
    if rank == 0:  # the store goes with this process, so it must outlast the others' reading
        store.wait([f"read/{task}" for task in range(size)])
    return len(set(all_work)) == 1
