"""On a real SLURM, have jobs hit their time limit, and check that they end as straight runs do.

It submits the two scripts in examples/slurm and a submitit sweep, which take about five minutes,
on CPUs. Run it in a folder that the nodes share. `scripts/local_slurm` gives it a cluster of one.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

import harness
from scripts.contents import contents, differing

if TYPE_CHECKING:
    from harness.engine.loop import Engine

ROOT = Path(__file__).parents[1]
RUN = [
    "model=mlp",
    "model.dropout=0.1",
    "trainer.duration=200",
    "trainer.device=cpu",
    "trainer.threads=1",
    "trainer.checkpoint_minutes=null",
    "trainer.eval_every=null",
]
SLOW = [*RUN, "+hooks.slow._target_=scripts.slurm_check.Slow"]
GRID = ["-m", "scheduler.warmup_steps=0,20"]


class Slow(harness.Hook):
    """Makes the first attempt outlast its time limit."""

    reports_only = True

    def on_step_end(self, engine: Engine) -> None:
        is_first_attempt = int(os.environ.get("SLURM_RESTART_COUNT", 0)) == 0
        if is_first_attempt:
            time.sleep(1)


def call(*command: object) -> str:
    """Run a command and return its output, or exit if it fails."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if process.returncode:
        sys.exit(f"{command} failed:\n{process.stdout}{process.stderr}")
    return process.stdout.strip()


def submit(script: str, *flags: str) -> str:
    """Submit one of the example scripts with a limit of two minutes, and return its job's id."""
    return call("sbatch", "--parsable", "--time=2", *flags, ROOT / "examples/slurm" / script, *SLOW)


def compare(label: str, run: Path, straight: Path, logs: list[Path]) -> bool:
    """Print and return whether `run` was resumed, and ended as the uninterrupted `straight` did."""
    output = "".join(log.read_text() for log in logs)
    resumed_steps = re.findall(r"resuming at step (\d+)", output)
    if not (resumed_steps and (run / "curves.png").exists()):
        print(f"{label}: was not saved, requeued and finished\n{output[-3000:]}")
        return False
    differences = differing(contents(run, last_only=True), contents(straight, last_only=True))
    print(f"{label}: resumed at step {resumed_steps[0]}, and {differences or 'nothing'} differs")
    return not differences


def check() -> bool:
    """Run the jobs that are cut off and the straight ones. Returns whether all pairs agree."""
    job_ids = {
        "torchrun": submit("torchrun.sbatch", "--cpus-per-task=2", "--signal=B:USR1@45"),
        "srun": submit("srun.sbatch", "--ntasks=2", "--signal=USR1@45"),
    }
    sweep = [sys.executable, "-m", "harness", *GRID]
    limits = ["hydra.launcher.timeout_min=2", "hydra.launcher.signal_delay_s=45"]
    call(*sweep, *SLOW, "hydra/launcher=slurm", *limits, "hydra.sweep.dir=sweep")

    call(*sweep, *RUN, "hydra.sweep.dir=straight")
    two_ranks = ["torchrun", "--standalone", "--nproc-per-node=2", "-m", "harness"]
    call(*two_ranks, *RUN, "hydra.run.dir=two")
    while call("squeue", "--noheader", f"--jobs={','.join(job_ids.values())}"):
        time.sleep(2)

    passed = []
    for name, job_id in job_ids.items():
        logs = [Path(f"slurm-{job_id}.out")]
        passed.append(compare(name, Path("runs", job_id), Path("two"), logs))
    submitit_logs = list(Path("sweep").glob(".submitit/*/*.out"))
    straight_jobs = sorted(Path("straight").glob("warmup*"))
    passed.append(bool(straight_jobs))  # or else nothing would be compared
    for job in straight_jobs:
        logs = [log for log in submitit_logs if job.name in log.read_text()]
        passed.append(compare(f"submitit, {job.name}", Path("sweep", job.name), job, logs))
    return all(passed)


def main() -> None:
    """Run the check in a new folder, with this checkout and this Python on the jobs' paths."""
    os.environ.update(PYTHONPATH=str(ROOT), RANKS_PER_NODE="2")
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    folder = tempfile.mkdtemp(prefix="slurm-check-", dir=Path.cwd())
    os.chdir(folder)
    print(f"working in {folder}", flush=True)
    if not check():
        sys.exit(1)


if __name__ == "__main__":
    main()
