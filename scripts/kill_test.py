"""Kill real runs with SIGKILL at random instants, and check that each ends as the straight run.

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

import torch

from harness.cli.main import main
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


def start(arguments: list[str], folder: Path, ranks: int) -> list[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    pids = []
    for rank in range(ranks):
        if pid := os.fork():
            pids.append(pid)
            continue
        for stream in (1, 2):
            os.dup2(os.open(f"{folder}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        if ranks > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os._exit(main([*arguments, f"hydra.run.dir={folder}"]))
    return pids


def saving(folder: Path) -> bool:
    saves = folder / "checkpoints"
    steps = (shards.name.partition(".")[0] for shards in saves.glob("*.shards"))
    return any(saves.glob(".*.partial")) or not all((saves / f"{s}.pt").exists() for s in steps)


def attempt(pids: list[int], folder: Path, after: float, in_save: bool) -> bool:
    """Returns whether the run was killed before it ended."""
    deadline, ended = time.monotonic() + after, os.WEXITED | os.WNOHANG | os.WNOWAIT
    while not os.waitid(os.P_PID, pids[0], ended):
        if time.monotonic() >= deadline and (not in_save or saving(folder)):
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
            break
        time.sleep(0.001)
    status, *_ = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
    if status not in (0, -signal.SIGKILL):
        sys.exit(f"{folder} exited with {status}:\n{Path(f'{folder}.log').read_text()[-2000:]}")
    return status != 0


def check(kills: int, seed: int, root: Path, ranks: int, overrides: list[str]) -> None:
    arguments = list({own.partition("=")[0]: own for own in [*RUN, *overrides]}.values())
    torch.set_num_threads(1)  # a thread pool would not survive the forks
    for module in (
        "torch._dynamo",
        "matplotlib.figure",
        "harness.cli.train",
        "harness.distributed.fsdp",
    ):
        import_module(module)
    began, straight = time.monotonic(), root / "straight"
    attempt(start(arguments, straight, ranks), straight, math.inf, False)
    span, expected = time.monotonic() - began, contents(straight)
    rng, done, in_saves, runs = random.Random(seed), 0, 0, 0
    while done < kills:
        runs += 1
        folder = root / f"run{runs}"
        while attempt(
            start(arguments, folder, ranks),
            folder,
            rng.uniform(0, 0.6 * span) if done < kills else math.inf,
            rng.random() < 0.5,
        ):
            done += 1
            in_saves += saving(folder)
        if wrong := differing(expected, contents(folder)):
            sys.exit(f"run {runs} differs from the straight one in {wrong}")
    print(f"{done} kills, {in_saves} with a checkpoint half written, in {runs} runs: all identical")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--shard", action="store_true", help="on two ranks, unless --ranks is more")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        count, own = max(args.ranks, 1 + args.shard), [*SHARDED * args.shard, *args.overrides]
        check(args.kills, args.seed, Path(scratch), count, own)
