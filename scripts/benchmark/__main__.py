"""Time the harness and its peers on the same work, and print a table.

Every measurement is a process of its own. The contenders take turns, round after round, and a ratio
is the median of the rounds' ratios, so that a machine that speeds up or slows down favours nobody.
"""

from __future__ import annotations

import argparse
import os
import platform
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

from scripts.benchmark import updates
from scripts.benchmark.finetunes import finetunes, shards
from scripts.benchmark.forecasts import forecasts
from scripts.benchmark.sharding import sharding
from scripts.benchmark.sweeps import halving, overhead, sweeps
from scripts.benchmark.timing import HARNESS, measure, race
from scripts.benchmark.updates import bf16, guard, mlp, resnet, scaling


def startup(folder: Path, rounds: int) -> None:
    floor = "import os, torch; torch.optim.AdamW([torch.zeros(1)]); os._exit(0)"
    contenders = {
        "import torch, build an optimizer": partial(measure, "-c", floor),
        "to the first update": partial(
            measure, *HARNESS, "+hooks.leave._target_=scripts.benchmark.first_update.Leave"
        ),
        "`--help`": partial(measure, *HARNESS, "--help"),
        "`preview`": partial(measure, *HARNESS, "preview"),
        "a refused override": partial(measure, *HARNESS, "scheduler.warmup=1", status=2),
    }
    race("Start-up", contenders, rounds, memory=False)


if __name__ == "__main__":
    every = (resnet, bf16, mlp, guard, sweeps, halving, overhead, startup, scaling)
    parts = {part.__name__: part for part in (*every, sharding, finetunes, shards, forecasts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="one round, against Lightning alone")
    args = parser.parse_args()
    if args.quick:
        args.rounds, updates.PEERS = 1, ["lightning"]
    libraries = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "lightning", "pytorch-ignite")
    )
    print(
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, {libraries}\n"
    )
    print(
        "| Work | Contender | Time | Times the first row (range) | Peak MB |\n|---|---|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for chosen in args.only:
            parts[chosen](Path(scratch), args.rounds)
