"""What schedulers, file systems and launchers do to a run. See also scripts/slurm_check.py."""

import errno
import os
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from omegaconf import OmegaConf

import harness
from harness.distributed.ranks import refuse_shared_gpus
from harness.store.sweep import SweepFolder
from harness.sweeps.jobs import Jobs
from harness.sweeps.launchers import tune
from tests.commands import all_on_two_ranks
from tests.forking import fork
from tests.support import (
    TINY,
    column,
    finish,
    free_port,
    hook,
    own,
    result,
    table,
    wait_for,
)


def test_ranks_on_one_gpu_are_refused_before_nccl_would_fail():
    refuse_shared_gpus(["a 0", "b 0"])
    with pytest.raises(harness.InputError, match=r"2 ranks have only 1 GPUs.*trainer.device=cpu"):
        refuse_shared_gpus(["a 0", "a 0"])


class Transposed(torch.nn.Linear):
    """Has a buffer that is not contiguous."""

    def __init__(self):
        super().__init__(3, 1)
        self.register_buffer("mix", torch.rand(3, 3).t())

    def forward(self, x):
        return super().forward(x @ self.mix)


def test_a_transposed_buffer_is_exchanged(cli):
    run = [*own(), "task=regression", "trainer.device=cpu", "model=custom"]
    run += ["model._target_=tests.distributed.test_clusters.Transposed"]
    all_on_two_ranks([*run, "hydra.run.dir=two"])
    cli(*run, "hydra.run.dir=one")
    assert column("two", "loss") == pytest.approx(column("one", "loss"), rel=1e-4)


def test_a_group_that_cannot_start_names_the_interface_setting(cli, monkeypatch):
    def fail(*arguments, **named):
        raise RuntimeError("Gloo connectFullMesh failed with Connection refused")

    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("harness.distributed.ranks.rendezvous_store", torch.distributed.HashStore)
    monkeypatch.setattr("torch.distributed.init_process_group", fail)
    assert "set GLOO_SOCKET_IFNAME" in cli(*TINY, status=1).err


class Ranks(harness.Hook):
    """Logs the number of ranks."""

    def on_step_end(self, engine):
        engine.record["ranks"] = engine.world.size


@pytest.mark.parametrize("seeds", [(0, 0), (0, 1)])
def test_sruns_tasks_join_if_they_were_given_the_same_work(seeds):
    job_step = {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NUM_NODES": "1",
        "SLURM_JOB_ID": "7",
        "MASTER_PORT": str(free_port()),
    }
    count_ranks = "+hooks.ranks._target_=tests.distributed.test_clusters.Ranks"
    tasks = []
    for number, seed in enumerate(seeds):
        env = job_step | {"SLURM_PROCID": str(number), "SLURM_LOCALID": str(number)}
        tasks.append(fork(*TINY, f"seed={seed}", f"hydra.run.dir=run{seed}", count_ranks, env=env))
    for task in tasks:
        finish(task)
    expected_ranks = 2 if seeds[0] == seeds[1] else 1
    for seed in seeds:
        assert set(column(f"run{seed}", "ranks")) == {expected_ranks}


SUBMITIT = ["-m", *TINY, "hydra/launcher=submitit_local", "hydra.sweep.dir=sweep"]


def test_a_preempted_submitit_job_is_saved_and_queued_again(train):
    """SLURM sends SIGTERM, and later the signal that submitit asked for."""
    Path("hold").touch()
    hold = hook("Hold", step=7)
    sweep = fork(*SUBMITIT, hold)
    try:
        wait_for(lambda: any(Path().glob("held-*")))
        job = int(next(Path().glob("held-*")).name.removeprefix("held-"))
        os.kill(job, signal.SIGTERM)
        wait_for(lambda: any(Path("sweep").glob("*/curves.png")))
        os.kill(job, signal.SIGUSR2)
    finally:
        Path("hold").unlink()
    finish(sweep)
    (run,) = Path("sweep").glob("*/result.json")
    assert "resuming at step 8" in next(Path("sweep/.submitit").rglob("*.out")).read_text()
    assert column(run.parent, "loss") == column(train("straight", hold), "loss")


def test_a_killed_submitit_job_fails_alone(cli, monkeypatch):
    monkeypatch.setattr("submitit.Job._results_timeout_s", 1)  # its wait for a slow file system
    Path("armed").touch()
    fatal = hook("Signal", step=15, name="SIGKILL", rearm="true")
    grid = [override for override in SUBMITIT if "duration" not in override]
    said = "".join(cli(*grid, "trainer.duration=20,10", fatal, status=1))
    assert [row["status"] for row in table("sweep/report.csv")] == ["finished", "failed"]
    assert "it ended without a result" in said and "Traceback" not in said


class Copying(harness.Hook):
    """Copies the lock of a live run to the file `copy`."""

    def on_fit_start(self, engine):
        shutil.copy(engine.folder / ".lock", "copy")


def test_without_flock_a_killed_runs_lock_says_how_to_go_on(cli, train, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    with pytest.warns(UserWarning):
        train(
            "run", "trainer.stop_at=5", "+hooks.c._target_=tests.distributed.test_clusters.Copying"
        )
    lock = Path("run/.lock")
    lock.write_text(Path("copy").read_text().replace(os.uname().nodename, "another-node"))
    with pytest.warns(UserWarning):
        assert "If nothing is running in it, remove" in cli("resume", "run", status=2).err
        lock.unlink()
        cli("resume", "run")
    assert result("run")["status"] == "finished"


def test_a_job_takes_the_gpu_that_no_running_job_has(tmp_path):
    folder = SweepFolder(tmp_path)
    folder.scratch.mkdir()
    jobs = Jobs(folder, "", "", None, None)
    with jobs._slot() as first:
        with jobs._slot() as second:
            pass
        with jobs._slot() as replacement, jobs._slot() as third:
            assert (first, second, replacement, third) == (0, 1, 1, 2)


@pytest.mark.parametrize(
    ("resources", "typed", "asked"),
    [({"GPU": 4}, [], 1), ({}, [], 0), ({"GPU": 4}, ["hydra.launcher.ray.remote.num_gpus=0"], 0)],
)
def test_jobs_on_a_ray_cluster_ask_for_a_gpu_if_it_has_any(monkeypatch, resources, typed, asked):
    """Ray is not among the tests' packages, so this holds only what is asked of it."""
    plugin = "hydra_plugins.hydra_ray_launcher"
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(cluster_resources=lambda: resources))
    monkeypatch.setitem(sys.modules, f"{plugin}._launcher_util", SimpleNamespace(start_ray=id))
    settings = {"init": {"address": "auto"}, "remote": {"num_gpus": 0}}
    launcher = {"_target_": f"{plugin}.ray_launcher.RayLauncher", "ray": settings}
    composed = OmegaConf.create({"hydra": {"launcher": launcher, "overrides": {"hydra": typed}}})
    tune(composed, SweepFolder(Path()), 2, devices={"auto"})
    assert composed.hydra.launcher.ray.remote.num_gpus == asked


def test_a_live_tensorboard_follows_a_resume(cli, train):
    """This is the reader of `--load_fast=false`."""
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    train("run", "trainer.stop_at=5")
    live = EventAccumulator("run/tensorboard", tensor_size_guidance={"scalars": 0}).Reload()
    cli("resume", "run")
    assert [event.step for event in live.Reload().Tensors("loss")] == list(range(20))
