"""Make the tasks that `srun` starts the ranks of one run, as torchrun would."""

from __future__ import annotations

import os
import socket
import subprocess
from datetime import timedelta
from typing import Any

from harness.errors import RunError, describe_error

_PATIENCE = timedelta(minutes=5)
_hosted: list[Any] = []
"""The store, which must last as long as the process."""


def is_srun_task() -> bool:
    get = os.environ.get
    is_launched = "RANK" in os.environ or "SUBMITIT_FOLDER" in os.environ
    return int(get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not is_launched


def join_srun_tasks(work: object) -> None:
    """Tasks that were given different `work`, such as a seed each, stay runs of their own."""
    import torch.distributed as dist

    env = os.environ
    rank, size = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
    is_local = env.get("SLURM_STEP_NUM_NODES") == "1"
    host = env.get("MASTER_ADDR") or ("127.0.0.1" if is_local else _first_node())
    number = 100 * int(env["SLURM_JOB_ID"]) + int(env.get("SLURM_STEP_ID", 0))
    port = int(env.get("MASTER_PORT") or 10_000 + number % 19_997)
    try:
        listener = None if rank else socket.create_server((host if is_local else "", port)).detach()
        store = dist.TCPStore(host, port, size, not rank, _PATIENCE, master_listen_fd=listener)  # type: ignore[attr-defined]
        _hosted.append(store)
        store.set(f"work/{rank}", ascii(work))
        given = set(store.multi_get([f"work/{task}" for task in range(size)]))
        store.set(f"read/{rank}", "")
        if not rank:
            store.wait([f"read/{task}" for task in range(size)])
    except (OSError, RuntimeError) as error:
        raise RunError(
            f"srun's {size} tasks could not meet at {host}:{port} ({describe_error(error)[:200]}). Set "
            "MASTER_ADDR and MASTER_PORT, or RANK=0 to have each train alone"
        ) from error
    if len(given) == 1:
        env.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=env["SLURM_LOCALID"])
        env.update(MASTER_ADDR=host, MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
        env["TORCHELASTIC_RUN_ID"] = f"slurm-{env['SLURM_JOB_ID']}"  # it names the default folder


def _first_node() -> str:
    names = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
    return subprocess.check_output(names, text=True).split()[0]
