"""Run the pilot that the `refined` contender needs, then experiment=schedule_shootout.

Usage: python -m scripts.shootout FOLDER [overrides]. Run it again to continue.
"""

from __future__ import annotations

import subprocess
import sys
from contextlib import chdir
from pathlib import Path

from harness.config.overrides import key_of

EXPERIMENT = "experiment=schedule_shootout"


def harness(*arguments: str) -> None:
    if status := subprocess.run(
        [sys.executable, "-m", "harness", *arguments], check=False
    ).returncode:
        sys.exit(status)


def located(override: str) -> str:
    """Paths are relative to where the script was started, and the runs start in FOLDER."""
    key, _, value = override.partition("=")
    return (
        f"{key}={Path(value).expanduser().absolute()}"
        if key in ("data.path", "--config-dir")
        else override
    )


if __name__ == "__main__":
    if len(sys.argv) < 2 or "=" in sys.argv[1] or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    folder, overrides = Path(sys.argv[1]), [located(override) for override in sys.argv[2:]]
    fixed = [
        o
        for o in overrides
        if key_of(o) not in ("contender", "peak", "seed") and not o.startswith("hydra")
    ]
    folder.mkdir(parents=True, exist_ok=True)
    with chdir(folder):
        # A seed of its own, so that `refined` is not tested on the batches that it was fitted to.
        harness(
            EXPERIMENT,
            *fixed,
            "--run",
            "contender=linear",
            "seed=100",
            "trainer.log_grad_norm=true",
            "hydra.run.dir=pilot",
        )
        harness("refine", "pilot", "--out=refined.csv")
        harness("-m", EXPERIMENT, *overrides, "hydra.sweep.dir=sweep")
