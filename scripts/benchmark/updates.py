"""The benchmark's parts on the time of one update."""

from __future__ import annotations

import os
import timeit
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness import schedules
from scripts.benchmark.timing import ALL_ROWS, HARNESS, Contender, device, measure, race

MLP = ["model=mlp"]
RESNET = ["experiment=cifar10_explicit", "scheduler=cosine"]
WORKER_COUNTS = sorted({0, min(8, os.cpu_count() or 1)})
RUN_PEER = ["-m", "scripts.benchmark.peers"]
NATIVE_SCHEDULES = (
    schedules.Linear,
    schedules.Cosine,
    schedules.Polynomial,
    schedules.Rex,
    schedules.WSD,
    schedules.InverseSqrt,
    schedules.Eden,
    schedules.Step,
    schedules.MultiStep,
    schedules.Exponential,
    schedules.CosineRestarts,
    schedules.OneCycle,
)


def write_random_data(folder: Path, shape: tuple[int, ...]) -> Path:
    """Write an .npz file of ten classes, and return its path. Four dimensions make it images."""
    rng = np.random.default_rng(0)
    x: NDArray[Any]
    if len(shape) == 4:
        x = rng.integers(256, size=shape, dtype=np.uint8)
    else:
        x = rng.standard_normal(shape, np.float32)
    y = rng.integers(10, size=len(x))
    file = folder / f"{'x'.join(map(str, shape))}.npz"
    np.savez(file, x_train=x, y_train=y, x_test=x[:256], y_test=y[:256])
    return file


def harness_contender(overrides: list[str], file: Path, skip: int, updates: int) -> Contender:
    """Return the harness, training on `file`. The first `skip` updates are not timed."""
    data = ["data=arrays", f"data.path={file}", ALL_ROWS]
    trainer = [f"trainer.duration={updates}", f"trainer.device={device()}"]
    return partial(measure, *HARNESS, *overrides, *data, *trainer, skip=skip)


def peer_contenders(
    peers: Sequence[str], file: Path, skip: int, updates: int, flags: Sequence[str] = ()
) -> dict[str, Contender]:
    """Return each peer as it is taught and tuned, at the worker count that a trial finds best."""
    contenders: dict[str, Contender] = {}
    for name in peers:
        run = partial(measure, *RUN_PEER, name, file, updates, *flags, skip=skip)
        seconds = {count: run(f"--workers={count}", "--tuned").seconds for count in WORKER_COUNTS}
        workers = min(seconds, key=seconds.__getitem__)
        contenders[f"{name}, {workers} workers"] = partial(run, f"--workers={workers}")
        contenders[f"{name}, tuned"] = partial(run, f"--workers={workers}", "--tuned")
    return contenders


def resnet(folder: Path, rounds: int, peers: Sequence[str], precision: str = "fp32") -> None:
    """Time an update of the CIFAR-10 recipe, on random images."""
    on_cpu = device() == "cpu"
    skip = 3 if on_cpu else 20
    updates = 15 if on_cpu else 170
    # Workers load ahead, so they would idle through the last updates of a whole epoch.
    batches = updates + 2 * max(WORKER_COUNTS)
    file = write_random_data(folder, (256 * batches, 32, 32, 3))
    flags = ["--bf16"] if precision == "bf16" else []
    overrides = [*RESNET, f"trainer.precision={precision}"]
    contenders = {
        "harness": harness_contender(overrides, file, skip, updates),
        **peer_contenders(peers, file, skip, updates, flags),
    }
    race(f"ResNet-20 in {precision}, an update", contenders, rounds)


def bf16(folder: Path, rounds: int, peers: Sequence[str]) -> None:
    """Time the same in bf16, except on a CPU that would only emulate it."""
    import torch

    if device() != "cpu" or torch.cpu._is_avx512_bf16_supported():
        # Ignite's ready-made trainer has no bf16 on a CPU.
        resnet(folder, rounds, [name for name in peers if name != "ignite"], "bf16")


def small_gpt(folder: Path) -> list[str]:
    """Write a file of random text, and return the overrides that train a small GPT on it."""
    file = folder / "text"
    file.write_bytes(np.random.default_rng(0).integers(32, 99, 10**6, "u1").data)
    data = ["data=text", f"data.path={file}", "data.val_limit=16"]
    sizes = ["model.width=64", "model.depth=2", "data.batch_size=16", "data.context=32"]
    return [*data, *sizes, "trainer.duration=1000"]


def guard(folder: Path, rounds: int) -> None:
    """Time an update of a small GPT, without the spike guard and with it."""
    gpt = [*HARNESS, *small_gpt(folder)]
    contenders = {
        "harness": partial(measure, *gpt, skip=100),
        "with `hooks=spike_guard`": partial(measure, *gpt, "hooks=spike_guard", skip=100),
    }
    race("The small GPT, an update", contenders, rounds, memory=False)


def mlp(folder: Path, rounds: int, peers: Sequence[str]) -> None:
    """Time an update of a model so small that the loop's own cost shows."""
    skip = 100
    updates = 4000
    file = write_random_data(folder, (64 * updates, 64))
    contenders: dict[str, Contender] = {
        "harness": harness_contender(MLP, file, skip, updates),
        "bare fused loop": partial(measure, *RUN_PEER, "bare", file, updates, skip=skip),
        **peer_contenders(peers, file, skip, updates),
    }
    race("MLP, an update", contenders, rounds)


def scaling(folder: Path, rounds: int) -> None:
    """Time an update as the run or its data grows tenfold, and a schedule early and late."""
    small = write_random_data(folder, (128_000, 64))
    large = write_random_data(folder, (1_280_000, 64))
    contenders = {
        "2,000 updates, 31 MB": harness_contender(MLP, small, skip=100, updates=2000),
        "20,000 updates": harness_contender(MLP, small, skip=100, updates=20_000),
        "312 MB": harness_contender(MLP, large, skip=100, updates=2000),
    }
    race("MLP at ten times the size, an update", contenders, rounds)
    curves = [kind().bind(10**9, steps_per_epoch=1000) for kind in NATIVE_SCHEDULES]
    early = max(_microseconds(curve, 10) for curve in curves)
    late = max(_microseconds(curve, 10**9 - 1) for curve in curves)
    print(
        f"\nThe slowest native schedule takes {early:.2f} µs at update 10, {late:.2f} µs at 10^9."
    )


def _microseconds(curve: schedules.Curve, step: int) -> float:
    """Return the time of one call of a curve, at best."""
    calls = 1000
    seconds = min(timeit.repeat(partial(curve, step), number=calls, repeat=5))
    return 1e6 * seconds / calls
