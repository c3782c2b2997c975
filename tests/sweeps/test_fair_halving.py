"""Halving prunes by what the sweep ranks by, and neither before a thaw nor on noise."""

import json
from pathlib import Path

import numpy as np
import pytest

from harness.engine.hook import Hook
from harness.schedules import Constant
from harness.sweeps.halving import RungResult, block_means, to_prune
from harness.tasks import Classification
from tests.support import table, tiny

BASE = [
    "-m",
    "model=mlp",
    "model.width=8",
    "data=arrays",
    "data.path=data.npz",
    "data.batch_size=4",
    "scheduler=constant",
    "trainer.duration=24",
    "trainer.device=cpu",
    "++hooks.tensorboard=null",
]
RATES = "optimizer.lr=1e-5,0.03,0.06"
HALVED = ["sweep.halving=3", "hydra.sweep.dir=halved"]
TINY_GAPS = "optimizer.lr=1e-6,2e-6,3e-6"


class Contrary(Classification):
    """A task with a metric that is better where the loss is worse."""

    monitor = "val_doubt:max"

    def metrics(self, model, batch):
        return {"doubt": self.loss(model, batch)}


class AddsDoubt(Hook):
    def on_eval_end(self, engine, metrics):
        metrics["val_doubt"] = metrics["val_loss"]


class Lucky(Hook):
    """The slowest rate has the best scheduled evaluation, and loses at every rung."""

    def on_eval_end(self, engine, metrics):
        is_slowest = engine.config["optimizer"]["lr"] == 1e-5
        metrics["val_loss"] = 5.0 if is_slowest else 6.0


class ThawsLate(Hook):
    def on_step_start(self, engine):
        next(engine.model.parameters()).requires_grad = engine.step >= 15


def write_data(wrong_labels=0):
    """Write four separable classes, for a run of one epoch. Some validation labels may be wrong."""
    y = np.arange(96) % 4
    x = np.eye(4, dtype="f")[y]
    y_val = y[:40].copy()
    y_val[:wrong_labels] = (y_val[:wrong_labels] + 1) % 4
    np.savez("data", x_train=x, y_train=y, x_val=x[:40], y_val=y_val)


def statuses(folder):
    """Return each rate's status, the winner's first."""
    return {row["optimizer.lr"]: row["status"] for row in table(f"{folder}/report.csv")}


def winner(folder):
    return next(iter(statuses(folder)))


def test_a_rate_whose_early_loss_is_the_lowest_wins_by_its_best(cli):
    write_data(wrong_labels=16)
    grid = [*BASE, "optimizer.lr=1e-5,1e-3,0.3", "trainer.monitor=val_loss", "trainer.eval_every=1"]
    cli(*grid, *HALVED)
    assert statuses("halved")["0.3"] == "pruned at 6"  # it has overfitted by then
    cli(*grid, "sweep.rank_by=best", *HALVED)
    assert winner("halved") == "0.3"

    # A resume ranks as the last start did, and not as a job's first.
    assert "best val_loss" in cli("resume", "halved").out


def test_the_leader_by_best_is_not_pruned_for_evaluations_that_do_not_count(cli):
    write_data()
    lucky = f"+hooks.lucky._target_={__name__}.Lucky"
    ranked = ["sweep.rank_by=best", "trainer.monitor=val_loss", "trainer.eval_every=5"]
    cli(*BASE, RATES, lucky, *ranked, *HALVED)
    assert winner("halved") == "1e-05"


@pytest.mark.parametrize(
    "monitor",
    [
        ["trainer.monitor=val_loss:max"],
        [f"task._target_={__name__}.Contrary"],
        [
            f"+hooks.doubt._target_={__name__}.AddsDoubt",
            "trainer.monitor=val_doubt:max",
            "trainer.eval_every=6",
        ],
    ],
    ids=["stated", "the task's", "a hook's"],
)
def test_a_monitor_that_goes_against_the_loss_decides(cli, monitor):
    write_data()
    cli(*BASE, RATES, *monitor, *HALVED)
    assert winner("halved") == "1e-05"
    assert statuses("halved")["0.06"] == "pruned at 6"


def test_a_hooks_metric_that_no_rung_has_prunes_nothing_and_says_so(cli):
    write_data()
    doubt = [f"+hooks.doubt._target_={__name__}.AddsDoubt", "trainer.monitor=val_doubt:max"]
    assert "3 settings go on unjudged" in cli(*BASE, RATES, *doubt, *HALVED).err
    assert set(statuses("halved").values()) == {"finished"}


@pytest.mark.parametrize(
    ("thaw", "slowest"),
    [
        (["hooks=thaw", "hooks.thaw.at=8"], "pruned at 12"),
        ([f"+hooks.mine._target_={__name__}.ThawsLate"], "finished"),
        (
            [
                "+optimizer.groups.body.match='*.bias'",
                "+scheduler@scheduler.groups.body=explicit",
                "scheduler.groups.body.phases=[[0,8],[0.001,16]]",
            ],
            "pruned at 12",
        ),
    ],
    ids=["by the hook", "by the user's hook", "by a group's rate"],
)
def test_nothing_is_judged_before_a_thaw(cli, thaw, slowest):
    write_data()
    cli(*BASE, RATES, *thaw, *HALVED)
    assert statuses("halved")["1e-05"] == slowest


def test_a_late_thaw_is_not_judged_by_an_early_one():
    def halfway(thaw, loss):
        return RungResult.from_curve(Constant().bind(100), 100, 50, (loss,), thaw=thaw)

    early = {loss: halfway(thaw=10, loss=loss) for loss in (1, 2, 3)}
    assert to_prune(early | {"late": halfway(thaw=40, loss=9)}, 3).keys() == {3}


def test_tiny_gaps_prune_nothing_in_any_round(cli):
    """The first round compares training losses, and the later ones validation."""
    cli("-m", *tiny("hooks.tensorboard=null", "data.limit=32"), TINY_GAPS, "seed=0,1", *HALVED)
    assert set(statuses("halved").values()) == {"finished"}


def test_a_gap_that_comes_and_goes_with_the_batch_is_noise():
    def of(losses):
        return RungResult((np.mean(losses),), samples=block_means(losses))

    best = of([1.0, 2.0, 1.0, 2.0])
    steady = of([1.2, 2.2, 1.2, 2.2])
    unsteady = of([2.2, 1.2, 2.2, 1.2])
    assert to_prune({"best": best, "steady": steady, "unsteady": unsteady}, 3).keys() == {"steady"}


def test_a_counted_score_and_the_loss_must_agree():
    def of(loss, accuracy):
        return RungResult((loss, -accuracy))

    results = {"lowest loss": of(0.3, 0.90), "most right": of(0.5, 0.95), "worse": of(0.6, 0.89)}
    assert to_prune(results, 3).keys() == {"worse"}


def test_a_sweep_of_format_2_keeps_the_rule_that_it_began_with(cli):
    write_data()
    cli(*BASE, TINY_GAPS, "trainer.stop_at=2", "hydra.sweep.dir=halved")
    for file in Path("halved").glob("*/launch.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 2}))
    output = cli("resume", "halved", "sweep.halving=3")
    assert "lr=1e-06: dropped at update 6" in output.out
