"""Branches onto other data: what counts as other, and what stays the trunk's."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import harness
from tests.support import (
    TINY,
    column,
    last,
    plain,
    result,
    table,
)


@pytest.fixture
def texts():
    """Write a.txt and b.txt, which share no letters. Returns the overrides for a.txt."""
    rng = np.random.default_rng(0)
    for name, letters in {"a": b"abc de", "b": b"xyz. "}.items():
        Path(f"{name}.txt").write_bytes(bytes(rng.choice([*letters], 3000).tolist()))
    return [
        "data=text",
        "data.path=a.txt",
        "data.context=8",
        "data.batch_size=4",
        "model.width=8",
        "model.depth=1",
        "trainer.eval_every=null",
        "scheduler.warmup_steps=2",
        "trainer.device=cpu",
    ]


@pytest.mark.pictures
@pytest.mark.parametrize("launcher", ["basic", "joblib"])
def test_a_sweep_of_cooldowns_on_two_data_sets(cli, texts, launcher):
    cli(
        *texts,
        "scheduler=constant",
        "trainer.duration=20",
        "trainer.keep_at=[50%]",
        "trainer.threads=1",
        "hydra.run.dir=trunk",
    )
    cooled = ["scheduler=wsd", "scheduler.cooldown_start=10"]
    sweep = [
        "branch",
        "trunk",
        "--at=50%",
        "-m",
        *cooled,
        "trainer.duration=12,16",
        "data.path=a.txt,b.txt",
        f"hydra/launcher={launcher}",
        "hydra.sweep.dir=many",
    ]
    assert "validate on different data" in cli(*sweep, "trainer.stop_at=null").out
    assert "0 of them to run" in cli(*sweep).out + cli("resume", "many").out
    for length in (12, 16):
        cli(
            *texts,
            *cooled,
            f"trainer.duration={length}",
            "trainer.threads=1",
            f"hydra.run.dir={length}",
        )
        same, other = sorted(Path("many").glob(f"duration-{length}_*"))
        assert column(same, "loss") == column(str(length), "loss")
        for key in ("model", "optimizer"):
            assert plain(last(same)[key]) == plain(last(str(length))[key])
        assert column(other, "lr") == column(same, "lr")
        assert column(other, "loss")[10] > column(same, "loss")[10]
        at_branch = torch.load(other / "checkpoints/step-00000010.pt")
        at_trunk = torch.load("trunk/checkpoints/step-00000010.pt")
        assert plain(at_branch["optimizer"]["state"]) == plain(at_trunk["optimizer"]["state"])
        adam_states = last(other)["optimizer"]["state"].values()
        assert {int(state["step"]) for state in adam_states} == {length}


def test_moved_data_is_not_other_data(cli, texts):
    cli(
        *texts,
        "scheduler=constant",
        "trainer.duration=12",
        "trainer.keep_at=5",
        "hydra.run.dir=trunk",
    )
    Path("a.txt").rename("moved.txt")
    cli("branch", "trunk", "--at=5", "data.path=moved.txt", "hydra.run.dir=again")
    assert plain(last("again")["model"]) == plain(last("trunk")["model"])


def test_the_model_and_its_normalisation_stay_the_trunks(cli):
    rng = np.random.default_rng(0)
    for name, (classes, top) in {"four": (4, 256), "two": (2, 50), "five": (5, 256)}.items():
        x = rng.integers(top, size=(20, 4, 4), dtype=np.uint8)
        y = np.arange(20) % classes
        np.savez(name, x_train=x, y_train=y, x_test=x, y_test=y)
    cli(*TINY, "data=arrays", "data.path=four.npz", "scheduler=plateau", "hydra.run.dir=trunk")
    cli(
        "branch",
        "trunk",
        "data.path=two.npz",
        "trainer.duration=30",
        "trainer.stop_at=21",
        "hydra.run.dir=two",
    )
    assert last("two")["hooks"]["scheduler"]["plateau"]["best"] is None
    cli("resume", "two")
    assert result("two")["data"]["mean"] == result("trunk")["data"]["mean"]
    assert harness.load_model("two")(torch.zeros(1, 1, 4, 4)).shape == (1, 4)
    said = cli("branch", "trunk", "data.path=five.npz", "trainer.duration=30", status=2)
    assert "needs 5 outputs, and the model has 4" in said.err


def images(name, seed=0, top=256, classes=4, prepare=lambda x: x, **more):
    """Write NAME.npz with 20 random images. `more` replaces some of its arrays."""
    x = prepare(np.random.default_rng(seed).integers(top, size=(20, 4, 4, 1), dtype=np.uint8))
    y = np.arange(20) % classes
    np.savez(name, **{"x_train": x, "y_train": y, "x_test": x, "y_test": y} | more)


@pytest.fixture
def branch(cli):
    """A function that branches from a trunk on a.npz, which ends within an epoch."""

    def run(*overrides, trunk=(), status=0):
        data = ["data=arrays", "data.path=a.npz", "data.batch_size=4", "trainer.duration=2"]
        if not Path("trunk").exists():
            cli(
                "model=mlp",
                "trainer.device=cpu",
                "scheduler=constant",
                *data,
                *trunk,
                "hydra.run.dir=trunk",
            )
        shutil.rmtree("on", ignore_errors=True)
        return cli(
            "branch", "trunk", "trainer.duration=6", *overrides, "hydra.run.dir=on", status=status
        )

    images("a")
    return run


def test_only_the_training_set_decides_whether_data_is_new(branch):
    branch()
    expected = column("on", "loss")
    images("moved")
    images("retested", y_test=np.zeros(20, int))
    for overrides in (
        ["data.path=moved.npz", "+data.extra_val.e=moved.npz"],
        ["data.path=moved.npz", "data.val_limit=3"],
        ["data.path=retested.npz"],
    ):
        branch(*overrides)
        assert column("on", "loss") == expected
    images("a", seed=1, top=50)
    branch("seed=1")
    assert last("on")["config"]["parent"]["new_data"]
    assert result("on")["data"]["mean"] == result("trunk")["data"]["mean"]


def test_naming_the_option_again_keeps_the_normalisation(branch):
    branch("data=arrays", "data.path=a.npz", trunk=["data.mean=0.1", "data.std=0.9"])
    assert [result("on")["data"][key] for key in ("mean", "std")] == [[0.1], [0.9]]


def test_pixels_are_not_standardised_in_silence_for_a_model_of_prepared_floats(cli, branch):
    images("a", prepare=lambda x: x / 255 + 0.001)
    images("clean", prepare=lambda x: x / 255)
    assert "data.mean: is null" in branch("data.path=clean.npz", status=2).err
    assert "data.mean: is null" in cli("evaluate", "trunk", "data.path=clean.npz").err
    branch("data.path=clean.npz", "data.mean=0", "data.std=1")


def test_data_with_fewer_classes_is_weighted_and_scored_on_all(branch):
    images("few", classes=2)
    branch("data.path=few.npz", "+data.extra_val.e=a.npz", trunk=["task.class_weights=balanced"])
    assert "val_e_loss" in result("on")["metrics"]


def test_a_ramp_that_ends_before_the_branch_is_refused(branch):
    assert "data.batch_ramp: ends at step 1" in branch("data.batch_ramp=[[2,1]]", status=2).err
    branch("data.batch_ramp=[[2,3]]")
    assert [float(row["batch_size"]) for row in table("on/steps.csv")[2:]] == [2, 4, 4, 4]
