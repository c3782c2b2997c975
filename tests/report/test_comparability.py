"""The report ranks by what it is told to, and names no winner among scores that differ in kind."""

import pytest

from tests.support import column, table, tiny

GRID = ["-m", *tiny("trainer.duration=2", "hooks.tensorboard=null"), "hydra.sweep.dir=sweep"]


def test_a_key_or_a_metric_in_the_wrong_case_is_refused(cli):
    axes = ["optimizer.lr=0.001,0.01", "scheduler=constant,cosine"]
    refusal = "'Optimizer.LR' is unknown. Did you mean optimizer.lr?"
    assert f"sweep.tune: {refusal}" in cli(*GRID, *axes, "sweep.tune=Optimizer.LR", status=2).err
    cli(*GRID, *axes)
    assert f"--tune: {refusal}" in cli("report", "sweep", "--tune=Optimizer.LR", status=2).err
    assert "Did you mean val_loss?" in cli("report", "sweep", "--metric=VAL_loss", status=2).err


def test_runs_with_other_validation_sets_have_no_winner(cli):
    output = cli(*GRID, "data.val_fraction=0.2,0.4", "seed=0,1").out
    assert "none is the best" in output
    assert "The best" not in output
    assert "Run the best again" not in output


def test_a_branchs_best_is_among_its_own_evaluations(cli, train):
    train("trunk", "trainer.eval_every=5", "scheduler=constant", "optimizer.lr=0.02")
    cli("branch", "trunk", "trainer.duration=30", "hydra.run.dir=branch")
    cli("report", "branch", "--metric=val_loss:max", "--best")
    losses = column("branch", "val_loss", "evals.csv")
    assert max(losses[:4]) > max(losses[4:])
    assert float(table("report/report.csv")[0]["val_loss"]) == pytest.approx(max(losses[4:]))
