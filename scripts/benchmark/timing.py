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
ALL_ROWS = "data.val_fraction=0"
"""As the peers do, the harness trains on every row, and validates on the test set."""
HARNESS = ["-m", "harness"]
LEAVE_AT_FIRST_UPDATE = "+hooks.leave._target_=scripts.benchmark.first_update.Leave"
STAMPS_FILE = "stamps.json"
RSS_UNITS_PER_MEGABYTE = 2**20 if sys.platform == "darwin" else 2**10
TABLE_HEADER = """\
| Work | Contender | Time | Times the first row (range) | Peak MB |
|---|---|--:|--:|--:|"""

# On Linux a process inherits its parent's peak memory, so a small one starts each contender.
STARTER = """
import resource, subprocess, sys, time
began = time.perf_counter()
code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
print([time.perf_counter() - began, code, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss])
"""


def device() -> str:
    """Return the device on which every contender trains."""
    import torch

    default = "cuda" if torch.cuda.is_available() else "cpu"
    return os.environ.get("HARNESS_TEST_DEVICE") or default


class Measured(NamedTuple):
    """The time and the peak memory of one run of a contender."""

    seconds: float
    megabytes: float


Contender = Callable[[], Measured]


def measure(*arguments: object, skip: int | None = None, status: int = 0) -> Measured:
    """Run Python with these arguments in an empty folder, and exit unless it ends with `status`.

    The time is the whole command's or, with `skip`, that of an update once so many have warmed up.
    """
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        report = subprocess.check_output(
            [sys.executable, "-c", STARTER, sys.executable, *map(str, arguments)],
            cwd=folder,
            stderr=log,
            env={**os.environ, "PYTHONPATH": str(ROOT)},
        )
        seconds, actual_status, max_rss = json.loads(report)
        if actual_status != status:
            sys.exit(f"{arguments} failed:\n{Path(log.name).read_text()[-3000:]}")
        if skip is not None:
            stamps = _read_stamps(Path(folder))
            seconds = (stamps[-1] - stamps[skip - 1]) / (len(stamps) - skip)
    return Measured(seconds, max_rss / RSS_UNITS_PER_MEGABYTE)


def write_stamps(stamps: list[float]) -> None:
    """Leave the time at the end of each of a peer's updates where `measure` looks for it."""
    Path(STAMPS_FILE).write_text(json.dumps(stamps))


def _read_stamps(folder: Path) -> list[float]:
    """Return the time at the end of each update, from the harness's log or a peer's stamps."""
    steps_log = next(folder.rglob("steps.csv"), None)
    if steps_log is None:
        return list(json.loads((folder / STAMPS_FILE).read_text()))
    return [float(row["elapsed"]) for row in csv.DictReader(steps_log.read_text().splitlines())]


def race(work: str, contenders: Mapping[str, Contender], rounds: int, memory: bool = True) -> None:
    """Print a row for each contender, with its time as a multiple of the first one's."""
    results: dict[str, list[Measured]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            results[name].append(run())
    first = next(iter(contenders))
    for name, runs in results.items():
        seconds = statistics.median(run.seconds for run in runs)
        megabytes = statistics.median(run.megabytes for run in runs)
        cells = [
            work if name == first else "",
            name,
            _format_time(seconds),
            "" if name == first else _format_ratios(runs, results[first]),
            f"{megabytes:,.0f}" if memory else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def _format_time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.1 else f"{1000 * seconds:.3f} ms"


def _format_ratios(runs: list[Measured], baselines: list[Measured]) -> str:
    """Return the median and the range of the rounds' ratios."""
    ratios = [run.seconds / base.seconds for run, base in zip(runs, baselines, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
