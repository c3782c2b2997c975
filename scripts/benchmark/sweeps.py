"""The benchmark's parts on whole sweeps."""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path

from scripts.benchmark.timing import HARNESS, Measured, measure, race
from scripts.benchmark.updates import MLP

LIGHTNING = ["-m", "scripts.benchmark.lightning_sweep", "-m"]
TUNED = ["quiet=true", "hydra/launcher=joblib"]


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
            "lightning": partial(measure, *LIGHTNING, *theirs),
            "lightning, joblib, no bar": partial(measure, *LIGHTNING, *theirs, *TUNED),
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
    theirs = [*LIGHTNING, f"warmup={warmups}", f"peak={peaks}"]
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
