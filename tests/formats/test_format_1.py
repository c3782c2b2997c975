"""What was stored in format 1 must open in every later release. The folder 1/ is never remade."""

import json
from pathlib import Path

import pytest
import torch

import harness
from harness.schedules import Plateau
from tests.formats import code
from tests.formats.stored import copy_stored_folders, old_losses
from tests.support import column, result, table

# How `run` and `sweep` were started.
COMMAND = [
    "model=mlp",
    "model.width=2",
    "data.limit=16",
    "data.batch_size=4",
    "trainer.duration=12",
    "trainer.device=cpu",
    "scheduler=linear",
    "optimizer.lr=0.012",
    "hooks.tensorboard=null",
]
RATES = [0.001 * (12 - k) for k in range(12)]


@pytest.fixture(autouse=True)
def _stored_folders():
    copy_stored_folders(version=1)


@pytest.mark.parametrize("again", [["resume", "run"], [*COMMAND, "hydra.run.dir=run"]])
def test_a_paused_run_continues(cli, again):
    assert "resuming at step 6" in cli(*again).out
    assert column("run", "lr") == pytest.approx(RATES)
    assert result("run")["status"] == "finished" and len(table("run/evals.csv")) == 3


def test_its_weights_load_score_and_branch(cli):
    saved = torch.load("run/checkpoints/step-00000004.pt", weights_only=True)
    assert torch.equal(
        harness.load_model("run", best=True).head.weight, saved["model"]["head.weight"]
    )
    scored = json.loads(cli("evaluate", "run", "--best", "--json").out)
    assert scored == pytest.approx(result("run")["metrics"], rel=1e-5)
    cli("branch", "run", "trainer.duration=24", "hydra.run.dir=child")
    assert column("child", "lr")[5:7] == pytest.approx([0.007, 0.009])


@pytest.mark.parametrize(
    "again", [["resume", "sweep"], ["-m", *COMMAND, "seed=0,1", "hydra.sweep.dir=sweep"]]
)
def test_a_paused_sweep_finds_its_jobs(cli, again):
    assert cli(*again).out.count("resuming at step 2") == 2
    assert [(row["runs"], row["status"]) for row in table("sweep/report.csv")] == [
        ("2", "finished")
    ]


def test_a_saved_scheduler_loads():
    scheduler = harness.ScheduledLR(torch.optim.SGD([torch.zeros(1)], 0.1), Plateau(), 100)
    scheduler.load("scheduler.json")
    assert (scheduler.last_epoch, scheduler.get_last_lr()) == (7, [0.05])


@pytest.mark.parametrize("name", ["averaged", "stream", "branch", "thawed", "frozen", "muon"])
def test_a_paused_run_ends_as_its_own_release_would_have_ended_it(cli, name):
    said = cli("resume", name, "--trust")  # some name the code in code.py
    assert "resuming at step 6" in said.out
    assert ("earlier version" in said.err) == (name == "muon")
    assert column(name, "loss") == old_losses(name)


def test_a_run_whose_numbers_were_wrong_goes_on_with_a_warning_given_once(cli):
    said = cli("resume", "padded", "trainer.stop_at=8", "--trust")
    assert "weighted by their examples, and now are by their targets" in said.err
    assert cli("resume", "padded").err == "" and column("padded", "loss") != old_losses("padded")
    assert "wte.weight stay with Muon" in cli("resume", "muon", "--trust").err


def test_a_folder_of_fit_continues():
    assert code.fit("fit").computed_steps == 12
    assert column("fit", "loss") == old_losses("fit")


def test_a_sweep_takes_up_its_fork(cli):
    cli("resume", "forks")
    jobs = ["forks/milestones-3-c0f9135c98", "forks/milestones-5-f232567953"]
    assert [column(job, "loss") for job in jobs] == [old_losses(job) for job in jobs]
    assert [result(job)["computed_steps"] for job in jobs] == [12, 9]


def test_a_sweep_of_format_1_takes_the_keys_of_later_versions(cli):
    assert cli("resume", "sweep", "sweep.halving=3").out.count("resuming at step 2") == 2


@pytest.mark.parametrize(
    ("name", "data", "change"),
    [("transparent", "drawings", "transparent"), ("x_valid", "x_valid.npz", "validation set")],
)
def test_data_that_is_now_read_otherwise_resumes_with_a_warning(cli, name, data, change):
    said = cli("resume", name, f"data.path={Path(data).resolve()}", "trainer.stop_at=3")
    assert "resuming at step 2" in said.out and change in said.err
    cli("resume", name, f"data.path={Path(data).resolve()}")
    assert result(name)["status"] == "finished"
