"""Time the harness and its peers on the same work, and print a table.

Every measurement is a process of its own. The contenders take turns, round after round, and a ratio
is the median of the rounds' ratios, so that a machine that speeds up or slows down favours nobody.
"""

from __future__ import annotations

import argparse
import os
import platform
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

from scripts.benchmark.finetunes import finetunes, shards
from scripts.benchmark.forecasts import forecasts, long_logs
from scripts.benchmark.instructions import instructions
from scripts.benchmark.large_models import large_models
from scripts.benchmark.sharding import sharding
from scripts.benchmark.sweeps import halving, overhead, sweeps, tune
from scripts.benchmark.timing import HARNESS, LEAVE_AT_FIRST_UPDATE, TABLE_HEADER, measure, race
from scripts.benchmark.two_hosts import two_hosts
from scripts.benchmark.updates import bf16, guard, mlp, resnet, scaling
from scripts.benchmark.verifying import verifying

PEERS = ("plain", "ignite", "lightning")


def startup(folder: Path, rounds: int) -> None:
    """Time how long commands take to start, against the least that any torch script needs."""
    bare_torch = "import os, torch; torch.optim.AdamW([torch.zeros(1)]); os._exit(0)"
    contenders = {
        "import torch, build an optimizer": partial(measure, "-c", bare_torch),
        "to the first update": partial(measure, *HARNESS, LEAVE_AT_FIRST_UPDATE),
        "`--help`": partial(measure, *HARNESS, "--help"),
        "`preview`": partial(measure, *HARNESS, "preview"),
        "a refused override": partial(measure, *HARNESS, "scheduler.warmup=1", status=2),
    }
    race("Start-up", contenders, rounds, memory=False)


def describe_machine(peers: Sequence[str]) -> str:
    """Return the system, the number of cores and the versions that the figures depend on."""
    packages = ["torch", "lightning"]
    if "ignite" in peers:
        packages.append("pytorch-ignite")
    libraries = [f"{name} {version(name)}" for name in packages]
    return (
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, {', '.join(libraries)}"
    )


def parts(
    peers: Sequence[str], alpaca: Path | None = None
) -> dict[str, Callable[[Path, int], None]]:
    """Return the benchmark's parts by name. Each takes a scratch folder and a number of rounds."""
    return {
        "resnet": partial(resnet, peers=peers),
        "bf16": partial(bf16, peers=peers),
        "mlp": partial(mlp, peers=peers),
        "guard": guard,
        "verifying": verifying,
        "sweeps": sweeps,
        "halving": halving,
        "tune": tune,
        "overhead": overhead,
        "startup": startup,
        "scaling": scaling,
        "two_hosts": two_hosts,
        "sharding": sharding,
        "large_models": large_models,
        "finetunes": finetunes,
        "instructions": partial(instructions, rows=alpaca),
        "shards": shards,
        "forecasts": forecasts,
        "long_logs": long_logs,
    }


def main() -> None:
    """Run the parts that the command line asks for."""
    names = list(parts(PEERS))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="one round, against Lightning alone")
    parser.add_argument("--alpaca", type=Path, help="a JSON file of rows, for `instructions`")
    args = parser.parse_args()
    rounds = 1 if args.quick else args.rounds
    peers = ["lightning"] if args.quick else PEERS
    print(f"{describe_machine(peers)}\n\n{TABLE_HEADER}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.only:
            parts(peers, args.alpaca)[name](Path(scratch), rounds)


if __name__ == "__main__":
    main()
