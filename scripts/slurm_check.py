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
RUN = ["model=mlp", "model.dropout=0.1", "trainer.duration=200", "trainer.device=cpu"]
RUN += ["trainer.threads=1", "trainer.checkpoint_minutes=null", "trainer.eval_every=null"]
SLOW = [*RUN, "+hooks.slow._target_=scripts.slurm_check.Slow"]
GRID = ["-m", "scheduler.warmup_steps=0,20"]


class Slow(harness.Hook):
    """Makes the first attempt outlast its time limit."""

    reports_only = True

    def on_step_end(self, engine: Engine) -> None:
        time.sleep(0 if int(os.environ.get("SLURM_RESTART_COUNT", 0)) else 1)


def call(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


def submit(script: str, *flags: str) -> str:
    return call("sbatch", "--parsable", "--time=2", *flags, ROOT / "examples/slurm" / script, *SLOW)


def report(what: str, run: Path, straight: Path, logs: list[Path]) -> bool:
    said = "".join(log.read_text() for log in logs)
    resumed = re.findall(r"resuming at step (\d+)", said)
    if not (resumed and (run / "curves.png").exists()):
        print(f"{what}: was not saved, requeued and finished\n{said[-3000:]}")
        return False
    wrong = differing(contents(run, last_only=True), contents(straight, last_only=True))
    print(f"{what}: resumed at step {resumed[0]}, and {wrong or 'nothing'} differs")
    return not wrong


def check() -> bool:
    own = [sys.executable, "-m", "harness"]
    scripts = {
        "torchrun": submit("torchrun.sbatch", "--cpus-per-task=2", "--signal=B:USR1@45"),
        "srun": submit("srun.sbatch", "--ntasks=2", "--signal=USR1@45"),
    }
    limits = ["hydra.launcher.timeout_min=2", "hydra.launcher.signal_delay_s=45"]
    call(*own, *GRID, *SLOW, "hydra/launcher=slurm", *limits, "hydra.sweep.dir=sweep")
    call(*own, *GRID, *RUN, "hydra.sweep.dir=straight")
    call("torchrun", "--standalone", "--nproc-per-node=2", *own[1:], *RUN, "hydra.run.dir=two")
    while call("squeue", "--noheader", f"--jobs={','.join(scripts.values())}"):
        time.sleep(2)
    passed = [
        report(name, Path("runs", job), Path("two"), [Path(f"slurm-{job}.out")])
        for name, job in scripts.items()
    ]
    for job in sorted(Path("straight").glob("warmup*")):
        logs = Path("sweep").glob(".submitit/*/*.out")
        own_logs = [log for log in logs if job.name in log.read_text()]
        passed.append(report(f"submitit, {job.name}", Path("sweep", job.name), job, own_logs))
    return all(passed)


if __name__ == "__main__":
    os.environ.update(PYTHONPATH=str(ROOT), RANKS_PER_NODE="2")
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.chdir(folder := tempfile.mkdtemp(prefix="slurm-check-", dir=Path.cwd()))
    print(f"working in {folder}", flush=True)
    sys.exit(not check())
