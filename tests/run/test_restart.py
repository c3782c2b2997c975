"""Starting from a stored run: the same command again, `resume`, `branch` and `init_from`."""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import harness
from tests.support import (
    NOISY,
    REPRESENTATIVE_SCHEDULERS,
    ROOT,
    TINY,
    assert_same_run,
    checkpoints,
    column,
    last,
    option,
    plain,
    result,
    table,
)

COSINE = ["optimizer=sgd", "optimizer.lr=0.1", "trainer.duration=100"]


def snapshot(folder):
    """Return the content of each of a run's files, leaving out Hydra's."""
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path: path.read_bytes() for path in files if ".hydra" not in path.parts}


def test_the_same_command_continues_and_then_does_nothing(train):
    run = train("run", "trainer.stop_at=7")
    train("run", "trainer.checkpoint_every=2", "hooks.progress.seconds=1", "hooks.tensorboard=null")
    assert_same_run(run, train("straight"))
    before = snapshot(run)
    train("run")
    assert "nothing to do" in train.said.out and snapshot(run) == before


def test_two_runs_started_together_get_their_own_folders(cli):
    cli(*TINY)
    cli(*TINY)
    assert len(list(Path("outputs").glob("*/*/result.json"))) == 2


def test_a_changed_setting_is_refused_with_a_branch_command_that_works(cli, train):
    run = train("run", *COSINE, "trainer.stop_at=50")
    before = snapshot(run)
    train("run", "optimizer=sgd", "optimizer.lr=0.01", "trainer.duration=100", status=2)
    assert "optimizer.lr: is 0.1 in run, and 0.01 now" in train.said.err
    assert "is 0.1 in run" in cli("resume", run, "optimizer.lr=0.01", status=2).err
    cli(*shlex.split(train.said.err.splitlines()[-1])[3:], "hydra.run.dir=child")
    assert column("child", "lr")[49:51] == pytest.approx([0.05157054, 0.005])
    assert snapshot(run) == before
    cli("resume", run)
    assert column(run, "lr")[50] == pytest.approx(0.05)


def test_an_edited_config_is_noticed(cli, train):
    config = train("run", "trainer.stop_at=5") / "config.yaml"
    config.write_text(config.read_text().replace("lr: 0.003", "lr: 0.004"))
    assert "optimizer.lr: is 0.003" in cli("resume", "run", status=2).err


def test_logging_may_begin_midway(cli, train):
    cli("resume", train("run", "trainer.stop_at=5"), "trainer.log_grad_norm=true")
    assert [bool(row["grad_norm"]) for row in table("run/steps.csv")] == [False] * 5 + [True] * 15


def test_the_thread_count_is_restored(cli, train):
    run = train("run", "trainer.threads=2", "trainer.stop_at=5")
    train("run", "trainer.stop_at=9")
    assert result(run)["threads"] == 2 and torch.get_num_threads() == 1
    assert "trainer.threads was 2 and is now 1" in cli("resume", run, "trainer.threads=1").err


def test_data_is_found_from_elsewhere_may_move_and_may_not_change(cli, train, monkeypatch):
    shutil.copy(ROOT / "harness/data/images/digits.npz", "my.npz")
    run = train("run", "data=arrays", "data.path=my.npz", "trainer.stop_at=3")
    moved = Path("moved.npz").absolute()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    cli("resume", run, "trainer.stop_at=6")
    Path("../my.npz").rename(moved)
    assert f"data.path={moved}" in cli("resume", run, f"data.path={moved}", "trainer.stop_at=9").out
    arrays = dict(np.load(moved))
    np.savez(moved, **{**arrays, "x_train": 240 - arrays["x_train"]})
    assert "data: the content has changed" in cli("resume", run, f"data.path={moved}", status=2).err


def test_a_changed_rates_file_is_noticed(cli, train):
    Path("rates.csv").write_text("lr\n0.01\n")
    run = train("run", "scheduler=explicit", "scheduler.file=rates.csv", "trainer.stop_at=3")
    Path("rates.csv").write_text("lr\n0.02\n")
    assert "scheduler.file: the content has changed" in cli("resume", run, status=2).err


def test_a_finished_run_branches_to_a_longer_one_and_reports_the_jump(cli, train):
    said = cli("branch", train("run", *COSINE), "trainer.duration=200", "hydra.run.dir=child")
    assert column("child", "lr")[100] == pytest.approx(0.05)
    assert "the rate jumps from 2.467e-05 to 0.05 at step 100" in said.err
    assert last("child")["config"]["parent"] == {
        "checkpoint": str(checkpoints("run")[-1].absolute()),
        "step": 100,
    }
    assert result("child")["computed_steps"] == 100


def test_a_cooldown_branch_equals_a_run_planned_that_way(cli, train):
    parent = train(
        "parent", *NOISY, "scheduler=constant", "scheduler.warmup_steps=20%", "trainer.stop_at=13"
    )
    said = cli(
        "branch",
        parent,
        "scheduler=wsd",
        "trainer.duration=400",
        "scheduler.cooldown_steps=380",
        "trainer.stop_at=15",
        "hydra.run.dir=child",
    )
    shutil.rmtree(parent)
    cli("resume", "child", "trainer.stop_at=30")
    planned = train(
        "planned",
        *NOISY,
        "scheduler=wsd",
        "scheduler.warmup_steps=4",
        "trainer.duration=400",
        "scheduler.cooldown_steps=380",
        "trainer.stop_at=30",
    )
    assert "jumps" not in said.err
    assert column("child", "loss") == column(planned, "loss")
    assert plain(last("child")["optimizer"]) == plain(last(planned)["optimizer"])


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("model.width=9", "init_from="),
        ("optimizer=sgd", "init_from="),
        ("trainer.duration=20", "must be past"),
    ],
)
def test_a_branch_refuses_what_its_state_cannot_follow(cli, train, override, said):
    assert said in cli("branch", train("run"), override, status=2).err


def test_weights_alone_start_a_fresh_run(train):
    first = train("first")
    torch.save(last(first)["model"], "bare.pt")
    for source in ("first", "bare.pt"):
        second = train(f"from-{source}", f"init_from={source}", "optimizer.lr=0", "optimizer=sgd")
        assert plain(last(second)["model"]) == plain(last(first)["model"])
        assert len(column(second, "lr")) == 20
    train("third", "init_from=first", "model.width=9", status=2)
    assert "does not fit the model" in train.said.err


def test_saved_weights_score_what_the_run_reported(cli, train):
    run = train(
        "run",
        "data.limit=null",
        "data.batch_size=64",
        "trainer.eval_every=2",
        "trainer.monitor=val_loss:max",
    )
    outcome = result(run)
    assert json.loads(cli("evaluate", run, "--json").out) == outcome["metrics"] | outcome["test"]
    best = json.loads(cli("evaluate", run, "--json", "--best").out)
    assert best["val_loss"] == outcome["best"]["value"]
    digits = np.load(ROOT / "harness/data/images/digits.npz")
    pixels = torch.tensor(digits["x_test"]).permute(0, 3, 1, 2) / 255
    x = (pixels - outcome["data"]["mean"][0]) / outcome["data"]["std"][0]
    correct = harness.load_model(run)(x).argmax(1).numpy() == digits["y_test"]
    assert correct.mean() == outcome["test"]["test_accuracy"]
    assert "has no effect" in cli("evaluate", run, "optimizer.lr=1", status=2).err


def test_a_finished_run_does_not_stand_in_for_other_inputs(train):
    digits = dict(np.load(ROOT / "harness/data/images/digits.npz"))
    np.savez("a.npz", **digits)
    np.savez("b.npz", **{**digits, "x_test": digits["x_test"][::-1]})
    Path("rates.csv").write_text("lr\n0.01\n")
    common = ["data=arrays", "scheduler=explicit", "scheduler.file=rates.csv"]
    train("run", *common, "data.path=a.npz")
    train("run", *common, "data.path=b.npz", status=2)
    assert "data: the content has changed" in train.said.err
    Path("rates.csv").write_text("lr\n0.02\n")
    train("run", *common, "data.path=a.npz", status=2)
    assert "scheduler.file: the content has changed" in train.said.err
    train("tuned", "init_from=run", "trainer.stop_at=3")
    train("tuned", f"init_from={train('other')}", status=2)
    assert "init_from: is " in train.said.err


@pytest.mark.parametrize("name", REPRESENTATIVE_SCHEDULERS)
def test_a_branch_that_changes_nothing_is_its_parent(cli, train, name):
    parent = train(
        "parent",
        *option(name),
        "scheduler.warmup_steps=50%",
        "scheduler.offset=1",
        "trainer.checkpoint_every=4",
        "trainer.keep_checkpoints=9",
    )
    cli("branch", checkpoints(parent)[0], "hydra.run.dir=child")
    assert column("child", "lr") == column(parent, "lr")
    assert plain(last("child")["model"]) == plain(last(parent)["model"])


def test_a_longer_branch_has_no_second_warmup_under_plateau(cli, train):
    parent = train(
        "parent",
        "scheduler=plateau",
        "+scheduler@scheduler.schedule=constant",
        "scheduler.schedule.warmup_steps=50%",
    )
    cli("branch", parent, "trainer.duration=60", "scheduler.patience=99", "hydra.run.dir=child")
    assert set(column("child", "lr")[9:]) == {0.003}


def test_a_branch_may_watch_another_metric_or_drop_a_hook(cli, train):
    parent = train("parent", "hooks=early_stop", "hooks.early_stop.patience=2")
    cli("branch", parent, "trainer.monitor=val_loss", "trainer.duration=60", "hydra.run.dir=a")
    assert result("a")["step"] == 60
    cli("branch", parent, "hooks=[]", "trainer.duration=21", "hydra.run.dir=b")
    assert set(last("b")["config"]["hooks"]) == {"progress", "tensorboard"}


def test_what_cannot_apply_to_a_stored_run_is_refused(cli, train):
    run = train("run", "trainer.stop_at=10")
    assert "past it already" in cli("resume", run, "trainer.stop_at=5", status=2).err
    assert "trained on" in cli("evaluate", run, "data.val_fraction=0.2", status=2).err
    assert "optimizer.amsgrad" in cli("branch", run, "+optimizer.amsgrad=true", status=2).err


def test_other_peoples_event_files_are_left_alone(train):
    event_file = Path("run/tensorboard/events.out.tfevents.1.host")
    event_file.parent.mkdir(parents=True)
    event_file.touch()
    train("run")
    assert event_file.exists()


def test_the_command_offered_in_place_of_a_branch_works(cli, train):
    run = train("run", "trainer.stop_at=10")
    offered = cli("branch", run, "optimizer=sgd", status=2).err.splitlines()[-1]
    cli(*shlex.split(offered)[3:], "hydra.run.dir=fresh")
    optimizer = last("fresh")["config"]["optimizer"]["_target_"]
    assert (result("fresh")["step"], optimizer) == (20, "torch.optim.SGD")


def test_a_branch_cannot_give_rmsprop_a_momentum_that_it_never_had(cli, train):
    run = train("run", "optimizer=custom", "optimizer._target_=torch.optim.RMSprop")
    said = cli("branch", run, "++optimizer.momentum=0.9", "trainer.duration=30", status=2)
    assert "optimizer.momentum: is null in the checkpoint" in said.err
