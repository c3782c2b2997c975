"""The benchmark's parts on whole sweeps."""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path

from scripts.benchmark.timing import ALL_ROWS, HARNESS, Measured, measure, race
from scripts.benchmark.updates import MLP

LIGHTNING = ["-m", "scripts.benchmark.lightning_sweep", "-m"]
TUNED = ["quiet=true", "hydra/launcher=joblib"]


def sweeps(folder: Path, rounds: int) -> None:
    """Time two whole sweeps, against Lightning under Hydra."""
    warmups = "0,5,10,20,50,100,200,300"
    grids = {
        "8 warmups": ([f"scheduler.warmup_steps={warmups}"], [f"warmup={warmups}"]),
        "6 cooldowns": (
            ["experiment=cooldown_sweep"],
            ["shape=linear,cosine,sqrt", "final_ratio=0,0.1"],
        ),
    }
    for work, (harness_grid, lightning_grid) in grids.items():
        contenders = {
            "harness, joblib": partial(
                measure, *HARNESS, "-m", ALL_ROWS, *harness_grid, "hydra/launcher=joblib"
            ),
            "lightning": partial(measure, *LIGHTNING, *lightning_grid),
            "lightning, joblib, no bar": partial(measure, *LIGHTNING, *lightning_grid, *TUNED),
        }
        race(f"Sweep of {work}", contenders, rounds, memory=False)


def halving(folder: Path, rounds: int) -> None:
    """Time a grid with halving, against all of it in Lightning.

    Eight warmups at one peak and one seed would leave little to drop, so this grid has more.
    """
    warmups = "0,10,50,200"
    peaks = "0.001,0.003,0.01,0.03"
    seeds = "seed=0,1,2"
    harness_sweep = [*HARNESS, "-m", f"scheduler.warmup_steps={warmups}", f"optimizer.lr={peaks}"]
    harness_sweep += [ALL_ROWS, "sweep.halving=3", "hydra/launcher=joblib", seeds]
    lightning_sweep = [*LIGHTNING, f"warmup={warmups}", f"peak={peaks}", seeds]
    contenders = {
        "harness, joblib, halving": partial(measure, *harness_sweep),
        "lightning, the whole grid": partial(measure, *lightning_sweep),
    }
    race("4 warmups, 4 peaks, 3 seeds", contenders, rounds, memory=False)


def tune(folder: Path, rounds: int) -> None:
    """Time `tune` with its final run, against a grid of 24 in Lightning."""
    grid = ["warmup=0,12,60,120", "peak=0.00075,0.0015,0.003,0.006,0.012,0.024"]
    contenders = {
        "harness, `tune`": partial(measure, *HARNESS, "tune", "data.val_fraction=0"),
        "lightning, the grid": partial(measure, *LIGHTNING, *grid),
    }
    race("A tuned run; 4 warmups, 6 peaks", contenders, rounds, memory=False)


def overhead(folder: Path, rounds: int) -> None:
    """Time what a job costs besides its updates, in a small sweep and in a large one."""
    contenders = {f"of {jobs} jobs": partial(_time_between_jobs, jobs) for jobs in (40, 400)}
    race("A job's overhead", contenders, rounds, memory=False)


def _time_between_jobs(jobs: int) -> Measured:
    """Sweep over jobs of two updates that share a prefix, and time one's end to the next's."""
    with tempfile.TemporaryDirectory() as sweep:
        ratios = f"scheduler.final_ratio=range(0,1,{1 / jobs})"
        measure(*HARNESS, "-m", *MLP, "trainer.duration=2", ratios, f"hydra.sweep.dir={sweep}")
        ends = [path.stat().st_mtime for path in Path(sweep).glob("*/result.json")]
    return Measured(seconds=(max(ends) - min(ends)) / (len(ends) - 1), megabytes=0)
