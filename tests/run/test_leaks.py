"""Nothing is chosen on a test set, or on trained rows, and no score outlives its data."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import harness
from harness.data import Arrays, Datasets, Digits, ImageFolder
from harness.engine.evaluation import Evaluator
from harness.errors import InputError
from harness.hooks import EarlyStop
from harness.models import MLP
from harness.schedules import Constant
from harness.tasks import Classification
from tests.commands import all_on_two_ranks
from tests.formats.code import Points, Stream
from tests.support import last, plain, result, table, tiny

CPU = torch.device("cpu")
RANDOM_LABELS = [
    "data=arrays",
    "data.path=rows.npz",
    "data.limit=null",
    "data.batch_size=100",
    "model.width=128",
    "optimizer.lr=0.02",
    "scheduler=constant",
    "trainer.duration=60",
    "trainer.eval_every=null",
]


def save_random_rows(name, count):
    """Write the first `count` of some rows whose ten labels can only be learned by heart."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(400, 20))
    labels = rng.integers(10, size=400)
    np.savez(name, x_train=inputs[:count], y_train=labels[:count])


def scores(cli, *arguments):
    return json.loads(cli("evaluate", *arguments, "--json").out)


def test_by_default_a_tenth_validates_and_the_test_set_is_scored_once(train, monkeypatch):
    scored = []
    score_split = Evaluator.score_split

    def note_split(evaluator, model, split):
        scored.append((split, evaluator.feed.sizes[split]))
        return score_split(evaluator, model, split)

    monkeypatch.setattr(Evaluator, "score_split", note_split)
    train("run", "data.limit=null", "data.batch_size=64", "trainer.duration=2ep")
    assert scored == [("val", 144), ("val", 144), ("test", 360)]  # of the digits' 1,437 and 360
    assert result("run")["step"] == 2 * 21 and "selected on the test" not in train.said.out


def test_a_sweep_is_ranked_on_the_test_set_only_if_that_is_asked_for(cli):
    sweep = ["-m", *tiny("trainer.duration=2"), "optimizer.lr=0.1,0.01"]
    assert "on the test set" not in cli(*sweep, "hydra.sweep.dir=safe").out
    assert "on the test set" in cli(*sweep, "data.val_fraction=0", "hydra.sweep.dir=asked").out


def save_images(folder, count, seed):
    rng = np.random.default_rng(seed)
    for index in range(count):
        path = Path(folder, "ab"[index % 2], f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8)).save(path)


def test_rows_are_held_out_wherever_the_data_has_no_validation_set():
    def sizes(source):
        feed = source.load(0, CPU)
        assert source.train_size() == feed.sizes.get("train")
        return dict(feed.sizes)

    pair = {"x_train": np.arange(20.0), "y_train": np.arange(20) % 2}
    np.savez("alone", **pair)
    np.savez("with_val", **pair, X_valid=[-1.0], y_valid=[0])
    save_images("photos/train", 20, seed=0)
    save_images("photos/test", 4, seed=1)
    assert sizes(Arrays(path="alone.npz")) == {"train": 18, "val": 2}
    assert sizes(Arrays(path="with_val.npz")) == {"train": 20, "val": 1}
    assert sizes(ImageFolder(path="photos")) == {"train": 18, "val": 2, "test": 4}
    assert sizes(ImageFolder(path="photos/train", val_path="photos/test"))["train"] == 20
    assert sizes(Datasets(train=[1, 2, 3], test=[4])) == {"train": 2, "val": 1, "test": 1}
    assert sizes(Datasets(train=[1, 2, 3], val=[4])) == {"train": 3, "val": 1}
    assert sizes(Datasets(train=Stream(), test=Points(), val_fraction=0)) == {"val": 7}
    with pytest.raises(InputError, match="nothing can be held out of a stream"):
        sizes(Datasets(train=Stream(), test=Points()))
    assert sizes(Datasets(train=[1, 2, 3])) == {"train": 3}


OVERFITTING = [
    "model.width=32",
    "optimizer.lr=0.05",
    "scheduler=constant",
    "trainer.duration=100",
    "trainer.eval_every=5",
    "trainer.monitor=val_loss",
    "hooks.early_stop.patience=2",
]


@pytest.mark.parametrize("hooks", ["early_stop", "[early_stop,average]"])
def test_under_early_stopping_the_test_figure_is_of_the_best_weights(cli, train, hooks):
    train("run", *OVERFITTING, f"hooks={hooks}")
    outcome = result("run")
    assert outcome["test_step"] == outcome["best"]["step"] < outcome["step"]
    assert "of the best weights" in train.said.out and "best=True" in train.said.out
    assert outcome["test"]["test_loss"] == scores(cli, "run", "--best")["test_loss"]
    assert outcome["test"]["test_loss"] != scores(cli, "run")["test_loss"]


def test_a_sharded_run_tests_its_best_weights(cli):
    overrides = tiny(*OVERFITTING, "hooks=early_stop", "trainer.shard=true")
    all_on_two_ranks([*overrides, "hydra.run.dir=run"])
    outcome = result("run")
    assert outcome["test_step"] < outcome["step"]
    best = scores(cli, "run", "--best", "trainer.shard=false")
    assert outcome["test"]["test_loss"] == pytest.approx(best["test_loss"], rel=1e-5)


def test_fit_leaves_the_last_weights_in_the_model_after_testing_the_best():
    torch.manual_seed(0)
    model = MLP((1, 8, 8), 10, width=32)
    outcome = harness.fit(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), 0.05),
        schedule=Constant(),
        data=Digits(limit=38, batch_size=4),
        task=Classification(),
        trainer=harness.Trainer(duration=100, eval_every=5, monitor="val_loss", device="cpu"),
        folder="run",
        hooks={"stop": EarlyStop(patience=2)},
    )
    assert outcome.test_step < outcome.step
    assert plain(dict(model.state_dict())) == plain(dict(last("run")["model"]))


def test_weights_are_never_scored_on_rows_that_they_know_by_heart(cli, train):
    save_random_rows("rows", 300)
    save_random_rows("grown", 400)
    train("trunk", *RANDOM_LABELS)
    assert float(table("trunk/steps.csv")[-1]["loss"]) < 0.1
    chance = 0.3  # the truth is 0.1, and 40 rows are few

    assert scores(cli, "trunk", "data.path=grown.npz")["val_accuracy"] < chance
    branch = ["branch", "trunk", "trainer.duration=62"]
    cli(*branch, "data.path=grown.npz", "trainer.stop_at=61", "hydra.run.dir=branch")
    again = [*RANDOM_LABELS[2:-2], "data=arrays", "data.path=grown.npz", "trainer.duration=1"]
    train("again", *again, "init_from=trunk")
    assert result("again")["metrics"]["val_accuracy"] < chance

    assert "data.val_fraction: holds out 60" in cli(*branch, "data.val_fraction=0.2", status=2).err
    shutil.rmtree("trunk")
    cli("resume", "branch")
    assert result("branch")["metrics"]["val_accuracy"] < chance
    assert scores(cli, "branch") == result("branch")["metrics"]


def test_weights_that_were_trained_on_every_row_leave_none_to_hold_out(train):
    train("all", "data.limit=null", "data.val_fraction=0", "trainer.duration=1")
    train("again", "init_from=all", status=2)
    assert "has only 0 that the weights" in train.said.err
    train("asked", "init_from=all", "data.val_fraction=0", "trainer.duration=1")


def test_validation_rows_that_are_training_rows_are_counted(caplog):
    save_images("train", 8, seed=0)
    save_images("val", 6, seed=1)
    ImageFolder(path="train", val_path="val").load(0, CPU)
    assert not caplog.text
    shutil.copy("train/a/0.png", "val/a/copy.png")
    ImageFolder(path="train", val_path="val", memory_gb=0).load(0, CPU)
    assert "1 of the 7 rows of the validation set are also training rows" in caplog.text
    shutil.copytree("train", "copy")
    ImageFolder(path="train", val_path="copy").load(0, CPU)
    assert "8 of the 8 rows of the validation set" in caplog.text
    Datasets(train=range(100), val=range(100)).load(0, CPU)
    assert "64 of the 64 sampled rows of the validation set" in caplog.text


@pytest.mark.parametrize(
    ("start", "all_done"),
    [(["hydra.run.dir=out"], "nothing to do"), (["-m", "hydra.sweep.dir=out"], "0 of them to run")],
    ids=["run", "sweep"],
)
def test_finished_scores_are_not_handed_back_for_other_data(cli, start, all_done):
    command = [*tiny("data=arrays", "data.path=rows.npz", "data.limit=null"), *start]
    save_random_rows("rows", 30)
    cli(*command)
    assert all_done in cli(*command).out
    save_random_rows("rows", 31)
    assert "data: the content has changed" in cli(*command, status=2).err
    assert "data: the content has changed" in cli("resume", "out", status=2).err
    Path("rows.npz").unlink()
    assert all_done in cli("resume", "out").out


def test_a_branch_onto_a_file_that_grew_in_place_is_told_a_way_that_works(cli, train):
    save_random_rows("rows", 30)
    train("trunk", "data=arrays", "data.path=rows.npz", "data.limit=null", "trainer.duration=2")
    save_random_rows("rows", 40)
    branch = ["branch", "trunk", "trainer.duration=3"]
    assert "another name" in cli(*branch, "hydra.run.dir=same", status=2).err
    Path("rows.npz").rename("grown.npz")
    cli(*branch, "data.path=grown.npz", "hydra.run.dir=grown")
    assert result("grown")["status"] == "finished"


def test_a_grid_is_not_widened_on_other_data(cli):
    sweep = ["-m", *tiny("data=arrays", "data.path=rows.npz"), "hydra.sweep.dir=out"]
    save_random_rows("rows", 30)
    cli(*sweep, "seed=0")
    save_random_rows("rows", 31)
    assert "data: the content has changed" in cli(*sweep, "seed=1,2", status=2).err
    assert len(list(Path("out").glob("*/config.yaml"))) == 1


@pytest.mark.parametrize("kind", ["arrays", "text"])
def test_a_branch_onto_trained_data_needs_another_set_to_rank_by(cli, train, kind):
    if kind == "arrays":
        save_random_rows("all.npz", 100)
        rows = dict(np.load("all.npz"))
        np.savez("other.npz", x=-rows["x_train"], y=rows["y_train"])
        train("trunk", "data=arrays", "data.path=all.npz", "data.limit=null")
        trained = np.random.RandomState(0).permutation(100)[10:]
        np.savez("part.npz", **{name: array[trained] for name, array in rows.items()})
    else:
        letters = np.random.default_rng(0).integers(97, 123, 5000, np.uint8)
        letters[:4000].tofile("all.txt")
        letters[:2000].tofile("part.txt")
        letters[4000:].tofile("other.txt")
        text = ["data=text", "data.path=all.txt", "model.width=8", "trainer.duration=20"]
        cli(*text, "model.depth=1", "data.batch_size=2", "hydra.run.dir=trunk")
    (part,) = Path().glob("part.*")
    branch = ["branch", "trunk", f"data.path={part}", "trainer.duration=22", "hydra.run.dir=on"]
    assert "data.val_fraction: " in cli(*branch, status=2).err
    other_set = [f"+data.extra_val.other=other{part.suffix}", "trainer.monitor=val_other_loss"]
    assert "also training" in cli(*branch, *other_set).err
    assert scores(cli, "on") == result("on")["metrics"]
