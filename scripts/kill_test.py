"""Kill real runs with SIGKILL at random instants, and check that each ends as the straight run.

Each run is a forked process that calls the command line, so torch is imported only once. Half the
kills come at a uniformly random time, and half as soon as a checkpoint is being written after it.
"""

from __future__ import annotations

import argparse
import csv
import json
import os
import random
import signal
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness.cli.main import main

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


def start(folder: Path) -> int:
    if pid := os.fork():
        return pid
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    os._exit(main([*RUN, f"hydra.run.dir={folder}"]))


def saving(folder: Path) -> bool:
    return any((folder / "checkpoints").glob(".*.partial"))


def attempt(folder: Path, after: float, in_save: bool) -> bool:
    """Start the run, and return whether it was killed before it ended."""
    pid, deadline = start(folder), time.monotonic() + after
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if time.monotonic() >= deadline and (not in_save or saving(folder)):
            os.kill(pid, signal.SIGKILL)
            ended = os.waitpid(pid, 0)
            break
        time.sleep(0.0005)
    status = os.waitstatus_to_exitcode(ended[1])
    if status not in (0, -signal.SIGKILL):
        sys.exit(f"{folder} exited with {status}")
    return status != 0


def contents(folder: Path) -> Any:
    """Everything in the folder but its timings."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {k: plain(v) for k, v in value.items() if k != "elapsed"}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        return value.tolist() if isinstance(value, torch.Tensor) else value

    events = EventAccumulator(
        str(folder / "tensorboard"), {"scalars": 0}, purge_orphaned_data=False
    ).Reload()
    found: dict[str, Any] = {
        path.name: torch.load(path) for path in (folder / "checkpoints").iterdir()
    }
    found |= {
        path.name: list(csv.DictReader(path.read_text().splitlines()))
        for path in folder.glob("*.csv")
    }
    found |= {
        tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }
    found["result"] = json.loads((folder / "result.json").read_text())
    return plain(found | {"picture": (folder / "curves.png").read_bytes()})


def check(kills: int, seed: int, root: Path) -> None:
    torch.set_num_threads(1)  # a thread pool would not survive the forks
    for module in ("torch._dynamo", "matplotlib.figure", "harness.cli.train", "harness.run"):
        import_module(module)
    began = time.monotonic()
    attempt(root / "straight", float("inf"), False)
    span, expected = time.monotonic() - began, contents(root / "straight")
    rng, done, in_saves, runs = random.Random(seed), 0, 0, 0
    while done < kills:
        runs += 1
        folder = root / f"run{runs}"
        while attempt(
            folder, rng.uniform(0, 0.6 * span) if done < kills else float("inf"), rng.random() < 0.5
        ):
            done += 1
            in_saves += saving(folder)
        found = contents(folder)
        if wrong := [
            name for name in expected.keys() | found.keys() if expected.get(name) != found.get(name)
        ]:
            sys.exit(f"run {runs} differs from the straight one in {wrong}")
    print(f"{done} kills, {in_saves} with a checkpoint half written, in {runs} runs: all identical")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        check(args.kills, args.seed, Path(scratch))
