"""Time the harness and its peers on the same work, and print a table.

Every measurement is a process of its own. The contenders take turns, round after round, and a ratio
is the median of the rounds' ratios, so that a machine that speeds up or slows down favours nobody.
"""

from __future__ import annotations

import argparse
import os
import platform
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from harness import schedules
from scripts.benchmark.finetunes import finetunes, shards
from scripts.benchmark.forecasts import forecasts
from scripts.benchmark.timing import HARNESS, Measured, measure, race

MLP = ["model=mlp"]
RESNET = ["experiment=cifar10_explicit", "scheduler=cosine"]
WORKERS = sorted({0, min(8, os.cpu_count() or 1)})


def random_data(folder: Path, shape: tuple[int, ...]) -> Path:
    rng, file = np.random.default_rng(0), folder / f"{'x'.join(map(str, shape))}.npz"
    x = (
        rng.integers(256, size=shape, dtype=np.uint8)
        if len(shape) == 4
        else rng.standard_normal(shape, np.float32)
    )
    y = rng.integers(10, size=len(x))
    np.savez(file, x_train=x, y_train=y, x_test=x[:256], y_test=y[:256])
    return file


def ours(overrides: list[str], file: Path, skip: int, updates: int) -> Callable[[], Measured]:
    data = ["data=arrays", f"data.path={file}", f"trainer.duration={updates}"]
    return partial(measure, *HARNESS, *overrides, *data, skip=skip)


def peers(
    file: Path, skip: int, updates: int, channels_last: bool
) -> dict[str, Callable[[], Measured]]:
    """Each at the worker count that a trial finds best for it."""
    found: dict[str, Callable[[], Measured]] = {}
    for name in ("plain", "ignite", "lightning"):
        run = partial(measure, "-m", "scripts.benchmark.peers", name, file, updates, skip=skip)
        workers = min(WORKERS, key=lambda count, run=run: run(f"--workers={count}").seconds)  # type: ignore[misc]
        found[f"{name}, {workers} workers"] = partial(run, f"--workers={workers}")
        if channels_last:
            found[f"{name}, channels-last"] = partial(
                run, f"--workers={workers}", "--channels-last"
            )
    return found


def resnet(folder: Path, rounds: int) -> None:
    import torch

    skip, updates = (20, 170) if torch.cuda.is_available() else (3, 15)
    # Workers load ahead, so they would idle through the last updates of a whole epoch.
    file = random_data(folder, (256 * (updates + 2 * max(WORKERS)), 32, 32, 3))
    race(
        "ResNet-20, an update",
        {"harness": ours(RESNET, file, skip, updates), **peers(file, skip, updates, True)},
        rounds,
    )


def mlp(folder: Path, rounds: int) -> None:
    skip, updates = 100, 4000
    file = random_data(folder, (64 * updates, 64))
    bare = partial(measure, "-m", "scripts.benchmark.peers", "bare", file, updates, skip=skip)
    race(
        "MLP, an update",
        {
            "harness": ours(MLP, file, skip, updates),
            "bare fused loop": bare,
            **peers(file, skip, updates, False),
        },
        rounds,
    )


def sweeps(folder: Path, rounds: int) -> None:
    warmups = "0,5,10,20,50,100,200,300"
    grids = {
        "8 warmups": ([f"scheduler.warmup_steps={warmups}"], [f"warmup={warmups}"]),
        "6 cooldowns": (
            ["experiment=cooldown_sweep"],
            ["shape=linear,cosine,sqrt", "final_ratio=0,0.1"],
        ),
    }
    for work, (own, theirs) in grids.items():
        contenders = {
            "harness, joblib": partial(measure, *HARNESS, "-m", *own, "hydra/launcher=joblib"),
            "lightning": partial(measure, "-m", "scripts.benchmark.lightning_sweep", "-m", *theirs),
        }
        race(f"Sweep of {work}", contenders, rounds, memory=False)


def halving(folder: Path, rounds: int) -> None:
    """Eight warmups at one peak and one seed would leave little to drop, so this is a grid."""
    warmups, peaks, seeds = "0,10,50,200", "0.001,0.003,0.01,0.03", "seed=0,1,2"
    own = [
        f"scheduler.warmup_steps={warmups}",
        f"optimizer.lr={peaks}",
        "sweep.halving=3",
        "hydra/launcher=joblib",
    ]
    theirs = ["-m", "scripts.benchmark.lightning_sweep", "-m", f"warmup={warmups}", f"peak={peaks}"]
    contenders = {
        "harness, joblib, halving": partial(measure, *HARNESS, "-m", *own, seeds),
        "lightning, the whole grid": partial(measure, *theirs, seeds),
    }
    race("4 warmups, 4 peaks, 3 seeds", contenders, rounds, memory=False)


def overhead(folder: Path, rounds: int) -> None:
    """Jobs of two updates, all of one family. The time is from one's end to the next's."""

    def job(count: int) -> Measured:
        with tempfile.TemporaryDirectory() as own:
            ratios = f"scheduler.final_ratio=range(0,1,{1 / count})"
            measure(*HARNESS, "-m", *MLP, "trainer.duration=2", ratios, f"hydra.sweep.dir={own}")
            ends = [path.stat().st_mtime for path in Path(own).glob("*/result.json")]
        return Measured((max(ends) - min(ends)) / (len(ends) - 1), 0)

    race(
        "A job's overhead",
        {f"of {n} jobs": partial(job, n) for n in (40, 400)},
        rounds,
        memory=False,
    )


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


def scaling(folder: Path, rounds: int) -> None:
    small, large = (random_data(folder, (rows, 64)) for rows in (128_000, 1_280_000))
    contenders = {
        "2,000 updates, 31 MB": ours(MLP, small, 100, 2000),
        "20,000 updates": ours(MLP, small, 100, 20_000),
        "312 MB": ours(MLP, large, 100, 2000),
    }
    race("MLP at ten times the size, an update", contenders, rounds)
    kinds = [
        getattr(schedules, name)
        for name in (
            "Linear",
            "Cosine",
            "Polynomial",
            "Rex",
            "WSD",
            "InverseSqrt",
            "Eden",
            "Step",
            "MultiStep",
            "Exponential",
            "CosineRestarts",
            "OneCycle",
        )
    ]
    curves = [kind().bind(10**9, steps_per_epoch=1000) for kind in kinds]
    early, late = (
        max(min(timeit.repeat(partial(curve, k), number=1000, repeat=5)) for curve in curves)
        for k in (10, 10**9 - 1)
    )
    print(
        f"\nThe slowest native schedule takes {1000 * early:.2f} µs "
        f"at update 10, {1000 * late:.2f} µs at 10^9."
    )


if __name__ == "__main__":
    parts = {
        part.__name__: part
        for part in (
            resnet,
            mlp,
            sweeps,
            halving,
            overhead,
            startup,
            scaling,
            finetunes,
            shards,
            forecasts,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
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
