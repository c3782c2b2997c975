"""A run that is paused or cut off, and resumed, equals the straight run bit for bit."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from harness.config.plan import Plan
from harness.run.start import train as train_plan
from harness.store.folder import RunFolder
from harness.store.schema import Launch
from tests.support import (
    NOISY,
    REPRESENTATIVE_SCHEDULERS,
    assert_same_run,
    checkpoints,
    column,
    hook,
    option,
    result,
    scalars,
)

COSINE = ["optimizer=sgd", "optimizer.lr=0.1", "trainer.duration=100"]


@pytest.mark.parametrize("name", REPRESENTATIVE_SCHEDULERS)
def test_a_resume_from_every_step_equals_the_straight_run(train, name):
    restless = ["scheduler.patience=0", "scheduler.threshold=0.5"] if name == "plateau" else []
    straight = train(
        "straight",
        *option(name),
        *NOISY,
        *restless,
        "scheduler.warmup_steps=2",
        "data.limit=10",
        "trainer.duration=8",
        "trainer.eval_every=2",
        "trainer.checkpoint_every=1",
        "trainer.keep_checkpoints=8",
    )
    config = RunFolder(straight).config()
    for step in range(1, 9):
        cut = shutil.copytree(straight, Path(f"cut{step}").absolute())
        for later in (*checkpoints(cut)[step:], cut / "result.json"):
            later.unlink()
        train_plan(Plan(config), cut, Launch())
        assert_same_run(cut, straight)


@pytest.mark.parametrize(
    "extra",
    [
        [],
        ["trainer.micro_batch_size=2", "trainer.grad_clip=0.5"],
        ["trainer.precision=bf16"],
        ["trainer.precision=fp16", "data.std=0.02"],
        [
            "hooks=early_stop",
            "hooks.early_stop.patience=4",
            "hooks.early_stop.min_delta=9",
            "trainer.eval_every=3",
        ],
        ["hooks=average"],
        ["optimizer=muon"],
        ["optimizer=schedule_free"],
        ["experiment=rate_momentum_decay", "optimizer=sgd"],
    ],
    ids=" ".join,
)
def test_pauses_in_and_between_epochs_change_nothing(cli, train, extra):
    straight = train("straight", *NOISY, *extra)
    paused = train("paused", *NOISY, *extra, "trainer.stop_at=3")
    assert (result(paused)["status"], result(paused)["step"]) == ("stopped", 3)
    cli("resume", paused, "trainer.stop_at=1ep")
    cli("resume", paused, "trainer.stop_at=13")
    moved = paused.rename("moved elsewhere")
    cli("resume", moved)
    assert_same_run(moved, straight)
    assert result(moved)["computed_steps"] == result(straight)["step"]


def test_convolutions_resume_exactly(cli, train):
    model = ["model=resnet", "model.depth=8", "data.crop_pad=1"]
    cli("resume", train("paused", *model, "trainer.stop_at=13"))
    assert_same_run("paused", train("straight", *model))


@pytest.mark.parametrize(
    ("overrides", "stop", "expected"),
    [
        ([], 50, {50: 0.05, 51: 0.04842946}),
        (["scheduler=multistep", "scheduler.milestones=[4ep]"], "2ep", {39: 0.1, 40: 0.01}),
        (
            [
                "scheduler=chain",
                "scheduler.phases=[{duration:3,schedule:{_target_:harness.schedules.Constant}},"
                "{duration:7,schedule:{_target_:harness.schedules.Cosine}}]",
            ],
            4,
            {4: 0.09504844},
        ),
        (
            [
                "scheduler=plateau",
                "scheduler.patience=2",
                "scheduler.warmup_steps=15",
                "~task",
                "+task._target_=tests.user_code.Flat",
            ],
            35,
            {49: 0.1, 50: 0.05},
        ),
    ],
)
def test_the_rate_after_a_resume(cli, train, overrides, stop, expected):
    cli("resume", train("run", *COSINE, *overrides, f"trainer.stop_at={stop}"))
    assert {k: column("run", "lr")[k] for k in expected} == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("stop", [None, 9, 403])
def test_the_cifar_recipe_uses_its_rates_in_all_400_epochs(cli, stop):
    images = np.random.default_rng(0).integers(256, size=(4, 4, 4, 3), dtype=np.uint8)
    np.savez("tiny.npz", x_train=images, y_train=[0, 1, 0, 1], x_test=images, y_test=[0, 1, 0, 1])
    cli(
        "experiment=cifar10_explicit",
        "data=arrays",
        "data.path=tiny.npz",
        "data.batch_size=2",
        "model=mlp",
        "model.width=2",
        hook("Spy"),
        f"trainer.stop_at={stop or 'null'}",
        "hydra.run.dir=run",
    )
    cli("resume", "run")
    by_epoch = [0.01] * 5 + [0.1] * 195 + [0.01] * 100 + [0.001] * 100
    assert column("run", "default_lr") == np.repeat(by_epoch, 2).tolist()
    assert set(column("run", "default_momentum")) == {0.9}
    assert set(column("run", "default_decay")) == {1e-4}


def test_after_a_kill_each_step_is_logged_once(cli, train):
    run = train(
        "run",
        "trainer.duration=200",
        "trainer.eval_every=20",
        "trainer.checkpoint_every=100",
        "trainer.keep_checkpoints=99",
        "trainer.stop_at=150",
    )
    for path in checkpoints(run):
        if path.name > "step-00000100.pt":
            path.unlink()
    with (run / "steps.csv").open("a") as file:
        file.write("150,15,0.00")
    assert "resuming at step 100" in cli("resume", run).out
    assert column(run, "step") == [k for k, _ in scalars(run, "loss")] == list(range(200))
    assert (
        column(run, "step", "evals.csv")
        == [k for k, _ in scalars(run, "val_loss")]
        == list(range(20, 201, 20))
    )
    assert column(run, "elapsed") == sorted(column(run, "elapsed"))
