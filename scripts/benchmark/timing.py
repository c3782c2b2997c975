"""Run contenders in turns, each in a process of its own, and print their rows."""

from __future__ import annotations

import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
HARNESS = ["-m", "harness"]
# On Linux a process inherits its parent's peak memory, so a small one starts each contender.
STARTER = """
import resource, subprocess, sys, time
began = time.perf_counter()
code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print([time.perf_counter() - began, code, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss])
"""


def device() -> str:
    import torch

    return os.environ.get("HARNESS_TEST_DEVICE") or ("cuda" if torch.cuda.is_available() else "cpu")


class Measured(NamedTuple):
    seconds: float
    megabytes: float


Contenders = Mapping[str, Callable[[], Measured]]


def measure(*arguments: object, skip: int | None = None, status: int = 0) -> Measured:
    """The whole command's time or, with `skip`, that of an update once that many have warmed up."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        seconds, code, peak = json.loads(
            subprocess.check_output(
                [sys.executable, "-c", STARTER, sys.executable, *map(str, arguments)],
                cwd=folder,
                stderr=log,
                env={**os.environ, "PYTHONPATH": str(ROOT)},
            )
        )
        if code != status:
            sys.exit(f"{arguments} failed:\n{Path(log.name).read_text()[-3000:]}")
        if skip is not None:
            if steps := next(Path(folder).rglob("steps.csv"), None):
                stamps = [
                    float(row["elapsed"]) for row in csv.DictReader(steps.read_text().splitlines())
                ]
            else:
                stamps = json.loads(Path(folder, "stamps.json").read_text())
            seconds = (stamps[-1] - stamps[skip - 1]) / (len(stamps) - skip)
    return Measured(seconds, peak / (2**20 if sys.platform == "darwin" else 2**10))


def race(work: str, contenders: Contenders, rounds: int, memory: bool = True) -> None:
    """Print a row for each contender, with its time as a multiple of the first one's."""
    results = [{name: run() for name, run in contenders.items()} for _ in range(rounds)]
    for name in contenders:
        ratios = [own[name].seconds / next(iter(own.values())).seconds for own in results]
        seconds, megabytes = (statistics.median(own[name][i] for own in results) for i in (0, 1))
        shown = f"{seconds:.2f} s" if seconds >= 0.1 else f"{1000 * seconds:.3f} ms"
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        peak = f"{megabytes:,.0f}" if memory else ""
        first = name == next(iter(contenders))
        print(
            f"| {work if first else ''} | {name} | {shown} | {'' if first else ratio} | {peak} |",
            flush=True,
        )
