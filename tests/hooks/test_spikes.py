"""Skipped updates, the spike guard, and the advice after a run diverges."""

import shlex

import pytest
import torch

import harness
from harness.errors import RunError
from tests.commands import all_on_two_ranks
from tests.support import (
    NOISY,
    TINY,
    assert_same_run,
    column,
    last,
    own,
    plain,
    result,
    table,
)
from tests.zoo.loops import by_harness

GUARD = "hooks=spike_guard"


def poisoned(at="[8]", times="nan"):
    """Return the overrides for a task whose loss is multiplied by `times` at the steps `at`."""
    return [
        "task=custom",
        "task._target_=tests.user_code.Poisoned",
        f"+task.at={at}",
        f"+task.times='{times}'",
    ]


def skipped(run):
    return [int(row["step"]) for row in table(f"{run}/steps.csv") if row.get("skipped")]


class GradientRecorder(harness.Hook):
    """Records the gradient's norm and the weights at each update, and skips the steps `skip`."""

    def __init__(self, skip=()):
        self.skip = skip
        self.norms = []
        self.weights = []

    def on_gradients(self, engine):
        gradients = [p.grad.flatten() for p in engine.model.parameters() if p.grad is not None]
        self.norms.append(torch.cat(gradients).norm().item())
        self.weights.append(plain(engine.model.state_dict()))
        assert engine.gradient_norm().item() == pytest.approx(self.norms[-1], rel=1e-5)
        if engine.step in self.skip:
            engine.skip_update()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_hook_sees_the_gradients_unscaled_and_unclipped(precision):
    by_harness("wrapped", "plain", log_grad_norm=True, duration=1)
    recorder = GradientRecorder()
    hooks = {"look": recorder}
    by_harness("wrapped", "run", hooks, grad_clip=1e-3, precision=precision, micro_batch_size=2)
    assert recorder.norms[0] == pytest.approx(column("plain", "grad_norm")[0], rel=0.02)


@pytest.mark.parametrize(
    ("name", "precision"), [("wrapped", "fp32"), ("wrapped", "fp16"), ("a_closure", "fp32")]
)
def test_a_skipped_update_changes_no_weight_and_the_clock_goes_on(name, precision):
    recorder = GradientRecorder(skip=[2])
    by_harness(name, "run", {"look": recorder}, precision=precision)
    weights_before = recorder.weights
    assert weights_before[1] != weights_before[2]
    assert weights_before[2] == weights_before[3]
    assert weights_before[3] != weights_before[4]
    assert skipped("run") == [2]
    assert result("run")["skipped_steps"] == 1


def test_skipping_at_another_moment_is_refused():
    class Late(harness.Hook):
        def on_step_end(self, engine):
            engine.skip_update()

    with pytest.raises(RunError, match="only in a hook's on_gradients"):
        by_harness("wrapped", "run", {"late": Late()})


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_on_a_clean_run_the_guard_changes_no_bit(train, precision):
    overrides = [*NOISY, f"trainer.precision={precision}", "trainer.grad_clip=1"]
    guarded = train("guarded", *overrides, GUARD)
    unguarded = train("plain", *overrides)
    assert not skipped(guarded)
    assert column(guarded, "loss") == column(unguarded, "loss")
    assert plain(last(guarded)["model"]) == plain(last(unguarded)["model"])


@pytest.mark.pictures
def test_a_nan_and_a_huge_loss_are_skipped_alike_and_the_run_resumes_to_the_same_bits(cli, train):
    nan = train("nan", *NOISY, GUARD, *poisoned("[8,13]"))
    assert "skipped update 8: the loss is nan" in train.said.err
    assert "2 of the updates" in train.said.out
    assert "not drawn" not in train.said.err

    huge = train("huge", *NOISY, GUARD, *poisoned("[8,13]", 1000))
    assert skipped(nan) == skipped(huge) == [8, 13]
    assert plain(last(nan)["model"]) == plain(last(huge)["model"])  # batch norm's statistics too

    train("paused", *NOISY, GUARD, *poisoned("[8,13]", 1000), "trainer.stop_at=9")
    cli("resume", "paused")
    assert_same_run("paused", huge)


def test_ranks_skip_together(train):
    all_on_two_ranks([*TINY, GUARD, *poisoned(), "+task.rank=1", "hydra.run.dir=two"])
    one = train("one", GUARD, *poisoned())
    assert skipped("two") == [8]
    assert column("two", "loss") == pytest.approx(column(one, "loss"), rel=1e-4, nan_ok=True)


def test_too_many_skips_in_a_row_end_the_run(train):
    run = train("run", GUARD, "hooks.spike_guard.patience=3", *poisoned("[3,4,8,9,10]"), status=1)
    assert result(run)["status"] == "diverged"
    assert skipped(run) == [3, 4, 8, 9, 10]
    assert "skipped 3 updates in a row, up to step 10" in train.said.out


def suggested_arguments(output):
    """Return what follows `python -m harness` in the command that a diverged run prints."""
    command = output.out.partition("go on")[2].splitlines()[0]
    return shlex.split(command)[3:]


@pytest.mark.parametrize("times", ["nan", 1e30])
def test_a_bad_batch_is_named_and_the_printed_branch_gets_past_it(cli, train, times):
    train("run", "optimizer=sgd", *poisoned("[13]", times), status=1)
    assert "One batch is the likelier cause" in train.said.out
    assert "at step 13" in train.said.out
    arguments = suggested_arguments(train.said)
    assert arguments == ["branch", "run/checkpoints/step-00000010.pt", GUARD]

    cli(*arguments, "hydra.run.dir=on")
    assert result("on")["status"] == "finished"
    assert skipped("on") == [13]


@pytest.mark.parametrize(
    ("overrides", "cure"),
    [
        (["optimizer.lr=3e20"], "optimizer.lr=1e+20"),
        (
            [
                *own(duration=300)[:-1],
                "task=regression",
                "scheduler.warmup_steps=300",
                "optimizer.lr=3",
            ],
            "optimizer.lr=1",
        ),
        (["scheduler=explicit", "scheduler.phases=[[0.01,12],[3e12,8]]"], "scheduler.peak=1e+12"),
    ],
)
def test_too_high_a_rate_is_named(train, overrides, cure):
    train("run", "optimizer=sgd", "data.val_fraction=0", *overrides, status=1)
    assert "The rate is the likelier cause" in train.said.out
    assert suggested_arguments(train.said)[-1] == cure


def test_a_setting_that_is_nan_is_the_same_on_resume(cli, train):
    task = ["task=custom", "task._target_=tests.user_code.Poisoned", "+task.times=nan"]
    cli("resume", train("run", *task, "hooks=spike_guard", "trainer.stop_at=3"))
    assert result("run")["skipped_steps"] == 1
