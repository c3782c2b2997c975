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
SWEPT_KEYS = ("contender", "peak", "seed")
PILOT = [
    "--run",
    "contender=linear",
    "seed=100",  # its own, so that `refined` is not tested on the batches that it was fitted to
    "trainer.log_grad_norm=true",
    "hydra.run.dir=pilot",
]


def run_harness(*arguments: str) -> None:
    """Run a command of the harness, and exit with its status if it fails."""
    status = subprocess.call([sys.executable, "-m", "harness", *arguments])
    if status:
        sys.exit(status)


def with_absolute_path(override: str) -> str:
    """Make an override's path absolute: it was typed where the script started, not in FOLDER."""
    key, _, value = override.partition("=")
    if key in ("data.path", "--config-dir"):
        return f"{key}={Path(value).expanduser().absolute()}"
    return override


def applies_to_pilot(override: str) -> bool:
    """Return whether an override is about each run, rather than the grid or its launcher."""
    return key_of(override) not in SWEPT_KEYS and not override.startswith("hydra")


def main() -> None:
    """Train the pilot, refine its schedule and run the sweep, all in FOLDER."""
    if len(sys.argv) < 2 or "=" in sys.argv[1] or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    folder = Path(sys.argv[1])
    overrides = [with_absolute_path(override) for override in sys.argv[2:]]
    pilot_overrides = [override for override in overrides if applies_to_pilot(override)]
    folder.mkdir(parents=True, exist_ok=True)
    with chdir(folder):
        run_harness(EXPERIMENT, *pilot_overrides, *PILOT)
        run_harness("refine", "pilot", "--out=refined.csv")
        run_harness("-m", EXPERIMENT, *overrides, "hydra.sweep.dir=sweep")


if __name__ == "__main__":
    main()
