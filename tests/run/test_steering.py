"""Batch ramps, and branches onto other data."""

import os
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch

import harness
from tests.support import (
    NOISY,
    TINY,
    assert_same_run,
    checkpoints,
    column,
    last,
    own,
    plain,
    result,
    table,
    torchrun,
)

RAMP = "data.batch_ramp=[[2,25%],[3,25%]]"


def numbered(train="Numbered", duration="3ep"):
    return [
        *own(train, "Numbered", duration),
        "model=mlp",
        "+model.input_shape=[1]",
        "trainer.device=cpu",
        "task=custom",
        "task._target_=tests.user_code.Noting",
    ]


def seen():
    """The examples of each update since the last call."""
    updates = defaultdict(list)
    for line in Path("seen").read_text().splitlines():
        step, number = map(int, line.split())
        updates[step].append(number)
    Path("seen").unlink()
    return [updates[step] for step in sorted(updates)]


def test_a_ramp_reads_each_example_once_an_epoch_in_the_order_of_a_fixed_batch(cli):
    cli(*numbered(), "hydra.run.dir=fixed")
    order = [number for batch in seen() for number in batch]
    cli(*numbered(), RAMP, "trainer.micro_batch_size=2", "hydra.run.dir=ramped")
    batches = seen()
    assert [number for batch in batches for number in batch] == order
    # A quarter of 3 epochs is 17.25 examples, and half is 34.5.
    assert [*map(len, batches)] == [2] * 9 + [3, 2] + [3] * 4 + [4, 4, 3] + [4] * 5 + [3]
    assert column("ramped", "batch_size") == [2] * 9 + [3] * 6 + [4] * 9
    assert column("ramped", "epoch") == [0] * 11 + [1] * 7 + [2] * 6
    assert "batch_size" not in table("fixed/steps.csv")[0]


def test_a_ramp_has_the_same_examples_in_each_update_on_two_ranks(cli):
    overrides = [*numbered(duration=12), "data.batch_ramp=[[2,3],[5,2]]"]
    cli(*overrides, "hydra.run.dir=one")
    alone = seen()
    torchrun(*overrides, "hydra.run.dir=two")
    assert [*map(set, seen())] == [*map(set, alone)]
    assert column("two", "loss") == pytest.approx(column("one", "loss"), rel=1e-5)


@pytest.mark.parametrize("stop_at", [1, 9, 11, 16, 20])
def test_a_ramped_run_resumes_to_the_same_bits(cli, train, stop_at):
    overrides = [
        *NOISY,
        "trainer.duration=2ep",
        "data.batch_ramp=[[2,25%],[5,40%]]",
        "data.limit=40",
    ]
    train("paused", *overrides, f"trainer.stop_at={stop_at}")
    cli("resume", "paused")
    assert_same_run("paused", train("straight", *overrides))
    assert column("paused", "epoch", "evals.csv") == [1, 2]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_follows_a_ramp_through_a_resume(cli, workers):
    overrides = [*numbered("NumberedStream", "40samples"), "data.batch_ramp=[[2,25%],[3,15%]]"]
    cli(*overrides, f"data.workers={workers}", "hydra.run.dir=straight")
    batches = seen()
    assert [*map(len, batches)] == [2] * 5 + [3] * 2 + [4] * 6
    assert workers or [number for batch in batches for number in batch] == [*range(40)]
    cli(*overrides, f"data.workers={workers}", "trainer.stop_at=5", "hydra.run.dir=paused")
    cli("resume", "paused", "trainer.stop_at=6")
    cli("resume", "paused")
    assert seen() == batches


def test_preview_shows_the_batch(cli):
    said = cli(
        "preview", "trainer.duration=100", "data.batch_ramp=[[16,10%],[32,20%]]", "--csv=a.csv"
    )
    assert column(".", "batch_size", "a.csv") == [16] * 10 + [32] * 20 + [64] * 70
    assert "batch_size" in said.out


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.batch_ramp=[16,10%]", "data.batch_ramp[0]: must be [batch size, duration]"),
        ("data.batch_ramp=[[0,10%]]", "data.batch_ramp[0]: must be at least 1"),
        ("data.batch_ramp=[[2,5tokens]]", "data.batch_ramp[0]: counts tokens"),
        ("data.batch_ramp=[[1,5]]", "batch norm needs two"),
        ("trainer.keep_at=[50]", "trainer.keep_at: 50 is past the run's end"),
    ],
)
def test_a_bad_setting_is_refused(train, override, message):
    train("run", override, "model.batch_norm=true", status=2)
    assert message in train.said.err


def test_kept_checkpoints_outlast_pruning_and_a_resume_without_the_key(cli, train):
    train("run", "trainer.keep_checkpoints=1", "trainer.checkpoint_every=1", "trainer.stop_at=2")
    cli("resume", "run", "trainer.keep_at=[25%,7]", "trainer.stop_at=9")
    cli("resume", "run")
    assert {int(path.stem[5:]) for path in checkpoints("run")} == {
        5,
        7,
        20,
        result("run")["best"]["step"],
    }
    assert "no checkpoint at step 6" in cli("branch", "run", "--at=30%", status=2).err


def test_a_branch_with_another_batch_goes_on_from_the_same_example(cli):
    cli(*numbered(), "trainer.keep_at=2", "hydra.run.dir=trunk")
    order = [number for batch in seen() for number in batch]
    cli(
        "branch", "trunk", "--at=2", "data.batch_size=10", "trainer.stop_at=5", "hydra.run.dir=wide"
    )
    cli("resume", "wide")
    batches = seen()
    assert [number for batch in batches for number in batch] == order[8:]
    assert [*map(len, batches)] == [10, 5, 10, 10, 3, 10, 10, 3]
    cli("branch", "wide", "data.batch_size=23", "trainer.duration=92samples", "hydra.run.dir=wider")
    assert [*map(sorted, seen())] == [[*range(23)]]


@pytest.mark.parametrize(
    ("train", "other", "expected"),
    [("Numbered", "Numbered,first:100", 23), ("NumberedStream", "NumberedStream,first:100", 24)],
)
def test_a_branch_reads_other_data_from_its_start(cli, train, other, expected):
    cli(*numbered(train, 3), "hydra.run.dir=trunk")
    seen()
    data = f"++data.train={{_target_:tests.user_code.{other}}}"
    cli("branch", "trunk", data, "trainer.duration=9", "trainer.stop_at=5", "hydra.run.dir=other")
    cli("resume", "other")
    assert sorted(number for batch in seen() for number in batch) == [*range(100, 100 + expected)]


def test_a_branch_keeps_the_ramp_and_another_seed_changes_only_what_follows(cli, train):
    train("trunk", RAMP, "scheduler=constant")
    cli("branch", "trunk", "trainer.duration=80", "hydra.run.dir=longer")
    straight = train(
        "straight", "data.batch_ramp=[[2,5],[3,5]]", "scheduler=constant", "trainer.duration=80"
    )
    assert plain(last("longer")["model"]) == plain(last(straight)["model"])
    cli("branch", "trunk", "trainer.duration=80", "seed=1", "hydra.run.dir=seeded")
    assert column("seeded", "loss")[:20] == column(straight, "loss")[:20]
    assert column("seeded", "loss")[20] != column(straight, "loss")[20]


@pytest.fixture
def texts():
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
        assert (
            column(other, "lr") == column(same, "lr")
            and column(other, "loss")[10] > column(same, "loss")[10]
        )
        first, kept = (
            torch.load(Path(run, "checkpoints/step-00000010.pt")) for run in (other, "trunk")
        )
        assert plain(first["optimizer"]["state"]) == plain(kept["optimizer"]["state"])
        assert {int(own["step"]) for own in last(other)["optimizer"]["state"].values()} == {length}


def test_a_cooldowns_start_or_length_replaces_the_parents(cli, train):
    train("trunk", "scheduler=wsd", "scheduler.cooldown_steps=0", "optimizer.lr=0.004")
    cli("branch", "trunk", "scheduler.cooldown_start=22", "trainer.duration=24", "hydra.run.dir=a")
    cli("branch", "a", "scheduler.cooldown_steps=2", "trainer.duration=27", "hydra.run.dir=b")
    assert column("b", "lr")[21:] == pytest.approx([0.004, 0.004, 0.002, 0.004, 0.004, 0.002])


def test_halving_judges_branches_from_where_they_leave_the_trunk(cli, train):
    train("trunk", "scheduler=constant")
    cli(
        "branch",
        "trunk",
        "-m",
        "trainer.duration=40",
        "optimizer.lr=1e-6,1e-5,1e-4,1e-2,2e-2",
        "sweep.halving=3",
        "hydra.sweep.dir=many",
    )
    assert sorted(result(run)["step"] for run in Path("many").glob("lr-*")) == [25] * 3 + [40] * 2


def test_moved_data_is_not_other_data(cli, texts):
    cli(
        *texts,
        "scheduler=constant",
        "trainer.duration=12",
        "trainer.keep_at=5",
        "hydra.run.dir=trunk",
    )
    os.rename("a.txt", "moved.txt")  # noqa: PTH104
    cli("branch", "trunk", "--at=5", "data.path=moved.txt", "hydra.run.dir=again")
    assert plain(last("again")["model"]) == plain(last("trunk")["model"])


def test_the_model_and_its_normalisation_stay_the_trunks(cli):
    rng = np.random.default_rng(0)
    for name, (classes, top) in {"four": (4, 256), "two": (2, 50), "five": (5, 256)}.items():
        x, y = rng.integers(top, size=(20, 4, 4), dtype=np.uint8), np.arange(20) % classes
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


def test_a_plain_branch_of_a_ramped_trunk_keeps_plateaus_count(cli, train):
    plateau = ["scheduler=plateau", "scheduler.patience=3", "scheduler.threshold=0.5"]
    train("trunk", RAMP, *plateau, "trainer.eval_every=1", "trainer.keep_at=[7]")
    cli("branch", "trunk", "--at=7", "hydra.run.dir=again")
    assert column("again", "lr") == column("trunk", "lr") and len({*column("trunk", "lr")}) > 2


def images(name, seed=0, top=256, classes=4, prepare=lambda x: x, **more):
    x = prepare(np.random.default_rng(seed).integers(top, size=(20, 4, 4, 1), dtype=np.uint8))
    y = np.arange(20) % classes
    np.savez(name, **{"x_train": x, "y_train": y, "x_test": x, "y_test": y} | more)


@pytest.fixture
def branch(cli):
    """A function that branches from a trunk on a.npz, which ends within an epoch."""

    def run(*overrides, trunk=(), status=0):
        own = ["data=arrays", "data.path=a.npz", "data.batch_size=4", "trainer.duration=2"]
        if not Path("trunk").exists():
            cli(
                "model=mlp",
                "trainer.device=cpu",
                "scheduler=constant",
                *own,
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
    images("moved"), images("retested", y_test=np.zeros(20, int))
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
    images("a", prepare=lambda x: x / 255 + 0.001), images("clean", prepare=lambda x: x / 255)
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
