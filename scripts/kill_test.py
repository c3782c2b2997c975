"""Kill real runs with SIGKILL at random instants, and check that each ends as the straight run.

The straight run is the same run, never interrupted. The others are restarted after each kill.

Each rank is a forked process that calls the command line, so torch is imported only once. Half the
kills come at a uniformly random time, and half as soon as a checkpoint is being written after it.
Other arguments are overrides, such as `trainer.device=cuda trainer.deterministic=true`.
"""

from __future__ import annotations

import argparse
import math
import os
import random
import signal
import socket
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import NoReturn

import torch

from harness.cli.main import main as run_command
from scripts.contents import contents, differing

RUN = [
    "model.width=32",
    "model.depth=1",
    "data.limit=300",
    "data.batch_size=32",
    "data.crop_pad=1",
    "data.flip=true",
    "scheduler=plateau",
    "scheduler.patience=0",
    "scheduler.threshold=0.1",
    "+scheduler@scheduler.schedule=cosine",
    "scheduler.warmup_steps=10",
    "trainer.duration=120",
    "trainer.micro_batch_size=20",
    "trainer.checkpoint_every=3",
    "trainer.threads=1",
    "trainer.device=cpu",
    "hooks=average",
]


SHARDED = ["hooks=[]", "trainer.shard=true", "trainer.duration=40"]

SLOW_IMPORTS = (
    "torch._dynamo",
    "matplotlib.figure",
    "harness.cli.train",
    "harness.distributed.fsdp",
)
"""These are imported before any fork, so that a run's time goes into training."""

LATEST_KILL = 0.6
"""A kill comes within this share of the straight run's time."""


def start(arguments: list[str], folder: Path, ranks: int) -> list[int]:
    """Fork a process for each rank of a run, and return their ids."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    pids = []
    for rank in range(ranks):
        pid = os.fork()
        if pid == 0:
            _run_rank(arguments, folder, rank, ranks, port)
        pids.append(pid)
    return pids


def _run_rank(arguments: list[str], folder: Path, rank: int, ranks: int, port: int) -> NoReturn:
    log = os.open(_log_of(folder), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, sys.stdout.fileno())
    os.dup2(log, sys.stderr.fileno())
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os._exit(run_command([*arguments, f"hydra.run.dir={folder}"]))


def _log_of(folder: Path) -> Path:
    return Path(f"{folder}.log")


def is_saving(folder: Path) -> bool:
    """Return whether a run has a checkpoint that is half written."""
    checkpoints = folder / "checkpoints"
    if any(checkpoints.glob(".*.partial")):
        return True
    # Shards are written before the file that lists them.
    stems = [shards.name.partition(".")[0] for shards in checkpoints.glob("*.shards")]
    return not all((checkpoints / f"{stem}.pt").exists() for stem in stems)


def wait_or_kill(
    pids: list[int], folder: Path, after: float = math.inf, in_save: bool = False
) -> bool:
    """Kill a run `after` some seconds, or with `in_save` at its first save after them.

    Returns False if the run ended by itself first.
    """
    deadline = time.monotonic() + after
    while not _has_ended(pids[0]):
        if time.monotonic() >= deadline and (not in_save or is_saving(folder)):
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            break
        time.sleep(0.001)
    statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
    status = statuses[0]
    if status not in (0, -signal.SIGKILL):
        sys.exit(f"{folder} exited with {status}:\n{_log_of(folder).read_text()[-2000:]}")
    return status != 0


def _has_ended(pid: int) -> bool:
    """Look without reaping the process, so that its id can't pass to another before a kill."""
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def check(kills: int, seed: int, root: Path, ranks: int, overrides: list[str]) -> None:
    """Kill and restart runs under `root` this many times, and exit if one ends differently."""
    last_of_each_key = {override.partition("=")[0]: override for override in [*RUN, *overrides]}
    arguments = list(last_of_each_key.values())
    torch.set_num_threads(1)  # a thread pool would not survive the forks
    for module in SLOW_IMPORTS:
        import_module(module)

    straight = root / "straight"
    began = time.monotonic()
    wait_or_kill(start(arguments, straight, ranks), straight)
    straight_seconds = time.monotonic() - began
    expected = contents(straight)

    rng = random.Random(seed)
    killed = 0
    killed_in_saves = 0
    runs = 0
    while killed < kills:
        runs += 1
        folder = root / f"run{runs}"
        while True:
            pids = start(arguments, folder, ranks)
            after = rng.uniform(0, LATEST_KILL * straight_seconds) if killed < kills else math.inf
            if not wait_or_kill(pids, folder, after, in_save=rng.random() < 0.5):
                break
            killed += 1
            killed_in_saves += is_saving(folder)
        differences = differing(expected, contents(folder))
        if differences:
            sys.exit(f"run {runs} differs from the straight one in {differences}")
    print(
        f"{killed} kills, {killed_in_saves} with a checkpoint half written, "
        f"in {runs} runs: all identical"
    )


def main() -> None:
    """Run the check that the command line asks for, in a temporary folder."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--shard", action="store_true", help="on two ranks, unless --ranks is more")
    args = parser.parse_args()
    ranks = max(args.ranks, 1)
    overrides = args.overrides
    if args.shard:
        ranks = max(ranks, 2)
        overrides = [*SHARDED, *overrides]
    with tempfile.TemporaryDirectory() as scratch:
        check(args.kills, args.seed, Path(scratch), ranks, overrides)


if __name__ == "__main__":
    main()
