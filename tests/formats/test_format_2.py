"""What was stored in format 2 must open in every later release. The folder 2/ is never remade.

Beside the paused runs, losses.json and results.json say how their own release ended them.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import harness
from tests.commands import all_on_two_ranks, on_two_ranks
from tests.formats import code
from tests.formats.stored import TOLERANCE, copy_stored_folders, old_losses
from tests.support import column, result

# How `halving` was started. A signal stopped it in its second round, with one setting at that
# round's end, one within it and one at its start.
HALVING_COMMAND = [
    "-m",
    "trainer.duration=12",
    "trainer.device=cpu",
    "trainer.threads=1",
    "hooks.tensorboard=null",
    "trainer.keep_checkpoints=1",
    "trainer.eval_every=6",
    "data.batch_size=4",
    "model=mlp",
    "model.width=2",
    "data.limit=16",
    "optimizer.lr=0.001,0.003,0.01,0.03,0.1",
    "seed=0,1",
    "sweep.halving=2",
    "hydra.sweep.dir=halving",
]


@pytest.fixture(autouse=True)
def _stored_folders():
    copy_stored_folders(version=2)


def old_results():
    return json.loads(Path("results.json").read_text())


def assert_ended_as_in_its_release(name):
    expected = old_results()[name]
    actual = result(name)
    assert (actual["status"], actual["step"]) == (expected["status"], expected["step"]), name
    assert actual["metrics"] == pytest.approx(expected["metrics"], rel=TOLERANCE), name
    if expected["step"]:
        assert column(name, "loss") == old_losses(name)


@pytest.mark.parametrize(("name", "moved"), [("run", []), ("lora", ["data.path=tokens.npy"])])
def test_a_run_of_format_2_ends_as_its_own_release_would_have_ended_it(cli, name, moved):
    said = cli("resume", name, *moved)
    assert "resuming at step 6" in said.out and not said.err
    assert column(name, "loss") == old_losses(name)
    cli("export", name, "--out", "out")


def test_a_halved_sweep_of_format_2_is_reported_and_can_be_finished(cli):
    assert "pruned at 4" in cli("report", "sweep").out
    cli("resume", "sweep", "sweep.halving=null")
    job = "sweep/lr-0.001-1ada67feaf"
    assert column(job, "loss") == old_losses(job)


@pytest.mark.parametrize(
    "again", [["resume", "halving"], HALVING_COMMAND], ids=["resume", "the same command"]
)
def test_a_sweep_paused_in_a_round_keeps_its_jobs_and_decides_as_its_release(cli, again):
    assert "resuming at step 5" in cli(*again).out
    jobs = {path.parent.as_posix() for path in Path("halving").glob("*/config.yaml")}
    assert jobs == {name for name in old_results() if name.startswith("halving/")}
    for job in jobs:
        assert_ended_as_in_its_release(job)


def test_a_run_paused_in_a_batch_ramp_continues(cli):
    said = cli("resume", "ramp")
    assert "resuming at step 6" in said.out and not said.err
    assert column("ramp", "batch_size") == [2] * 3 + [3] * 5 + [4] * 4
    assert_ended_as_in_its_release("ramp")


def test_a_jsonl_run_keeps_its_held_out_rows(cli):
    said = cli("resume", "jsonl", "data.path=rows.jsonl")
    assert "resuming at step 6" in said.out and not said.err
    assert_ended_as_in_its_release("jsonl")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sharded_run_continues(cli, ranks):
    if ranks == 1:
        cli("resume", "sharded")
    else:
        all_on_two_ranks(["resume", "sharded"])
    assert column("sharded", "elapsed")[:6] == stored_timings("sharded")
    assert_ended_as_in_its_release("sharded")


def test_ranks_go_on_summing_in_the_order_of_their_release():
    ((status, said),) = on_two_ranks(["resume", "run"])
    assert status == 0 and "without DDP, since an earlier version began this run" in said


def test_a_folder_of_fit_with_class_weights_and_scores_continues():
    code.fit_with_class_weights("weighted")
    assert column("weighted", "elapsed")[:6] == stored_timings("weighted")
    assert_ended_as_in_its_release("weighted")


def test_a_folder_of_fit_goes_on_reading_text_as_its_release_did():
    code.fit_on_rows_of_text("fit_jsonl")
    assert column("fit_jsonl", "elapsed")[:6] == stored_timings("fit_jsonl")
    assert_ended_as_in_its_release("fit_jsonl")


@pytest.mark.parametrize("has_begun", [True, False])
def test_a_task_with_its_own_predict_is_told_that_its_labels_are_now_shifted(cli, has_begun):
    if not has_begun:
        shutil.rmtree("own_predict/checkpoints")
    said = cli("resume", "own_predict", "--trust", "trainer.stop_at=8")
    assert "the model was trained to copy its input" in said.err
    assert "were weighted by their examples" in said.err
    assert "earlier version" not in cli("resume", "own_predict").err


def test_a_job_that_had_not_begun_keeps_the_published_head_as_its_siblings_did(cli):
    published = code.publish_classifier("classifier")
    cli("resume", "unstarted_classifier", "--trust")  # its rate is next to nothing
    trained = harness.load_model("unstarted_classifier")
    torch.testing.assert_close(trained.classifier.weight, published.classifier.weight)


def test_the_jobs_of_a_sweep_of_branches_go_on_holding_out_the_rows_that_they_did(cli):
    (unstarted,) = Path("branches").glob("seed-0-*")
    cli("resume", unstarted)
    assert column(unstarted, "loss") == old_losses("branches/seed-0")

    command = ["branch", "run", "-m", "data.val_fraction=0.25", "seed=1"]
    cli(*command, "hydra.sweep.dir=branches")
    (added,) = {path.parent for path in Path("branches").glob("*/config.yaml")} - {unstarted}
    assert column(added, "loss") == old_losses("branches/seed-1")

    # A new sweep holds out only rows that are new to the parent, and so splits the data otherwise.
    cli(*command, "hydra.sweep.dir=new")
    (config,) = Path("new").glob("*/config.yaml")
    assert column(config.parent, "val_loss", "evals.csv") != column(added, "val_loss", "evals.csv")


def stored_timings(name):
    """Return the times of a stored run's updates, which a run that started over would not have."""
    return column(Path(__file__).with_name("2") / name, "elapsed")
