"""The jobs of a sweep start from the same state, whatever happens to the run that it came from."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from tests.formats.stored import copy_stored_folders
from tests.support import assert_same_run, checkpoints, column, hook, last, result, table, tiny

TRUNK = ["scheduler=constant", "trainer.keep_checkpoints=1", "trainer.eval_every=null"]
SWEEP = ["-m", *tiny("trainer.duration=3", "hooks.tensorboard=null"), "hydra.sweep.dir=sweep"]
BRANCHES = [
    "-m",
    "trainer.duration=9",
    "optimizer.lr=0.001,0.01",
    hook("Signal", step=6, name="SIGTERM"),
]


@pytest.fixture
def trunk(train):
    return train("trunk", *TRUNK, "trainer.stop_at=5")


def jobs(folder="sweep"):
    return sorted(path.parent for path in Path(folder).glob("*/config.yaml"))


def first_losses():
    """The first loss depends on the weights, and not on the rate."""
    return [column(job, "loss")[0] for job in jobs()]


def printed_command(output):
    return shlex.split(output.out.partition("Run the best again:\n")[2].splitlines()[0])[3:]


@pytest.mark.parametrize(
    ("source", "fate"),
    [
        ("trunk", "trains on"),
        ("trunk/checkpoints/step-00000005.pt", "is removed"),
        ("weights.pt", "is overwritten"),
    ],
)
def test_a_widened_grid_starts_from_the_weights_that_the_sweep_began_with(cli, trunk, source, fate):
    weights = last(trunk)["model"]
    torch.save(weights, "weights.pt")
    assert not cli(*SWEEP, f"init_from={source}", "optimizer.lr=0.001").err
    if fate == "trains on":
        cli("resume", trunk)
    elif fate == "is removed":
        shutil.rmtree(trunk)
    else:
        torch.save({name: 2 * weight for name, weight in weights.items()}, "weights.pt")

    output = cli(*SWEEP, f"init_from={source}", "optimizer.lr=0.001,0.01")
    assert "has changed or gone since the sweep began" in output.err
    assert "2 jobs, 1 of them to run" in output.out
    cli(*printed_command(output), "hydra.run.dir=again")
    assert first_losses() == [column("again", "loss")[0]] * 2
    assert_same_run("again", Path("sweep", table("sweep/report.csv")[0]["folders"]))


def test_a_job_that_is_resumed_alone_takes_the_sweeps_copy(cli, trunk):
    Path("armed").touch()
    stops = hook("Signal", step=1, name="SIGTERM")
    cli(*SWEEP, "init_from=trunk", "optimizer.lr=0.001,0.01", stops, status=143)
    cli("resume", trunk)
    cli("resume", jobs()[1])
    assert len(set(first_losses())) == 1


def test_a_search_keeps_its_weights_too(cli, trunk):
    search = [*SWEEP, "hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "init_from=trunk"]
    cli(*search, "optimizer.lr=interval(0.001,0.002)")
    cli("resume", trunk)
    cli(*search, "optimizer.lr=interval(0.01,0.02)")
    first, second = first_losses()
    assert first == second


def test_weights_that_no_job_could_start_from_may_be_mended(cli, trunk):
    grid = [*SWEEP, "init_from=weights.pt", "seed=0,1"]
    assert "init_from: " in cli(*grid, status=2).err
    torch.save({"other": torch.zeros(1)}, "weights.pt")
    assert "does not fit the model" in cli(*grid, status=1).out
    torch.save(last(trunk)["model"], "weights.pt")
    cli(*grid)


def test_a_sweep_with_no_copy_goes_on_only_if_the_weights_are_older_than_its_jobs(cli, trunk):
    cli(*SWEEP, "init_from=trunk", "optimizer.lr=0.001")
    os.utime(checkpoints(trunk)[0], (0, 0))  # no clock is too coarse for this
    shutil.rmtree("sweep/.origins")
    cli(*SWEEP, "init_from=trunk", "optimizer.lr=0.001,0.01")
    assert len(set(first_losses())) == 1

    shutil.rmtree("sweep/.origins")
    cli("resume", trunk)
    output = cli(*SWEEP, "init_from=trunk", "optimizer.lr=0.001,0.01,0.1", status=2)
    assert "was written after jobs of this sweep had started from it" in output.err
    assert len(jobs()) == 2


@pytest.mark.parametrize(
    ("point", "fate", "again"),
    [
        (["trunk"], "goes on", "resume"),
        (["trunk"], "goes on", "the same command"),
        (["trunk", "--at=5"], "is removed", "the same command"),
    ],
)
def test_interrupted_branches_finish_without_their_checkpoint(cli, trunk, point, fate, again):
    cli("branch", *point, *BRANCHES, "hydra.sweep.dir=straight")
    command = ["branch", *point, *BRANCHES, "hydra.sweep.dir=sweep"]
    Path("armed").touch()
    cli(*command, status=143)
    assert not checkpoints(jobs()[1])
    if fate == "goes on":
        cli("resume", trunk)
    else:
        shutil.rmtree(trunk)
    assert not Path("trunk/checkpoints/step-00000005.pt").exists()

    output = cli("resume", "sweep") if again == "resume" else cli(*command)
    assert [job.name for job in jobs()] == [job.name for job in jobs("straight")]
    for job, reference in zip(jobs(), jobs("straight"), strict=True):
        assert_same_run(job, reference)
    cli(*printed_command(output), "hydra.run.dir=again")
    assert_same_run("again", Path("sweep", table("sweep/report.csv")[0]["folders"]))


def test_another_point_of_the_trunk_gives_other_branches(cli, train):
    train("trunk", *TRUNK, "trainer.keep_at=[3]", "trainer.stop_at=5")
    grid = ["-m", "trainer.duration=7", "hydra.sweep.dir=sweep"]
    cli("branch", "trunk", "--at=3", *grid)
    cli("branch", "trunk", *grid)
    assert sorted(row["parent.step"] for row in table("sweep/report.csv")) == ["3", "5"]


def test_branches_with_no_record_of_their_point_keep_their_checkpoint(cli, train):
    train("trunk", *TRUNK, "trainer.keep_at=[5]", "trainer.stop_at=5")
    command = ["branch", "trunk", "-m", "trainer.duration=7", "hydra.sweep.dir=sweep"]
    cli(*command)
    launch_file = jobs()[0] / "launch.json"
    launch = json.loads(launch_file.read_text())
    del launch["branch_point"]
    launch_file.write_text(json.dumps(launch))
    shutil.rmtree("sweep/.origins")
    cli("resume", "trunk")
    assert "1 jobs, 0 of them to run" in cli(*command).out


@pytest.mark.parametrize(("name", "moved"), [("lora", ["data.path=tokens.npy"]), ("sharded", [])])
def test_the_copy_has_the_frozen_weights_and_the_shards(cli, name, moved):
    copy_stored_folders(version=2)
    command = ["branch", name, "-m", *moved, "trainer.duration=8", "hydra.sweep.dir=forks"]
    cli(*command, "optimizer.lr=0.001")
    shutil.rmtree(name)
    cli(*command, "optimizer.lr=0.001,0.01")
    assert [result(job)["status"] for job in jobs("forks")] == ["finished"] * 2
    first, second = (column(job, "loss")[:7] for job in jobs("forks"))
    assert first == second
