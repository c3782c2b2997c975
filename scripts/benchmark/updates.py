"""The benchmark's parts on the time of one update."""

from __future__ import annotations

import os
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from harness import schedules
from scripts.benchmark.timing import HARNESS, Measured, device, measure, race

MLP = ["model=mlp"]
RESNET = ["experiment=cifar10_explicit", "scheduler=cosine"]
WORKERS = sorted({0, min(8, os.cpu_count() or 1)})
PEERS = ["plain", "ignite", "lightning"]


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
    data += [f"trainer.device={device()}"]
    return partial(measure, *HARNESS, *overrides, *data, skip=skip)


def peers(file: Path, skip: int, updates: int, *flags: str) -> dict[str, Callable[[], Measured]]:
    """As taught and tuned, each at the worker count that a trial finds best for it."""
    found: dict[str, Callable[[], Measured]] = {}
    for name in PEERS:
        if name == "ignite" and "--bf16" in flags:  # its ready-made trainer has no bf16 on a CPU
            continue
        run = partial(measure, "-m", "scripts.benchmark.peers", name, file, updates, *flags)
        trials = {n: run(f"--workers={n}", "--tuned", skip=skip).seconds for n in WORKERS}
        run = partial(
            run, f"--workers={(workers := min(trials, key=trials.__getitem__))}", skip=skip
        )
        found |= {f"{name}, {workers} workers": run, f"{name}, tuned": partial(run, "--tuned")}
    return found


def resnet(folder: Path, rounds: int, precision: str = "fp32") -> None:
    skip, updates = (3, 15) if device() == "cpu" else (20, 170)
    # Workers load ahead, so they would idle through the last updates of a whole epoch.
    file = random_data(folder, (256 * (updates + 2 * max(WORKERS)), 32, 32, 3))
    own = ours([*RESNET, f"trainer.precision={precision}"], file, skip, updates)
    theirs = peers(file, skip, updates, *["--bf16"] * (precision == "bf16"))
    race(f"ResNet-20 in {precision}, an update", {"harness": own, **theirs}, rounds)


def bf16(folder: Path, rounds: int) -> None:
    """Left out on a CPU that would only emulate it."""
    import torch

    if device() != "cpu" or torch.cpu._is_avx512_bf16_supported():
        resnet(folder, rounds, "bf16")


def guard(folder: Path, rounds: int) -> None:
    (file := folder / "text").write_bytes(
        np.random.default_rng(0).integers(32, 99, 10**6, "u1").data
    )
    gpt = [*HARNESS, "data=text", f"data.path={file}", "data.val_limit=16", "trainer.duration=1000"]
    gpt += ["model.width=64", "model.depth=2", "data.batch_size=16", "data.context=32"]
    contenders = {
        "harness": partial(measure, *gpt, skip=100),
        "with `hooks=spike_guard`": partial(measure, *gpt, "hooks=spike_guard", skip=100),
    }
    race("The small GPT, an update", contenders, rounds, memory=False)


def mlp(folder: Path, rounds: int) -> None:
    skip, updates = 100, 4000
    file = random_data(folder, (64 * updates, 64))
    bare = partial(measure, "-m", "scripts.benchmark.peers", "bare", file, updates, skip=skip)
    race(
        "MLP, an update",
        {
            "harness": ours(MLP, file, skip, updates),
            "bare fused loop": bare,
            **peers(file, skip, updates),
        },
        rounds,
    )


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
