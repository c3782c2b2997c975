"""Schedules that are derived from a pilot's gradient norms."""

from pathlib import Path

import numpy as np
import pytest

from harness.advice.refine import refine
from tests.support import TINY, column, finish, spawn, table


@pytest.mark.parametrize("power", [1, 2])
def test_constant_norms_give_linear_decay(power):
    refined = refine([3.0] * 101, power)
    assert refined.rates == pytest.approx([1 - k / 100 for k in range(101)])
    assert not refined.fell_back


@pytest.mark.parametrize(
    ("power", "by_hand"), [(1, [2.25, 2, 3, 2, 1, 0]), (2, [1.0625, 1, 3, 2, 1, 0])]
)
def test_a_rate_is_its_weight_times_the_later_weights(power, by_hand):
    # With power 1 the weights are 1/2, 1/2, 1, 1, 1, 1, so the first rate is 1/2 * 9/2.
    assert refine([2, 2, 1, 1, 1, 1], power).rates == pytest.approx([rate / 3 for rate in by_hand])


def test_spikes_are_filtered_out():
    norms = np.ones(200)
    norms[[50, 51, 120, 199]] = [90, 90, 1e-6, 1e-6]
    assert refine(norms, 2) == refine(np.ones(200), 2)


@pytest.mark.parametrize("end", [1e-3, 0])
def test_norms_that_collapse_late_fall_back_to_linear_decay(end):
    refined = refine([1.0] * 85 + [end] * 16, 2)
    assert refined.fell_back
    assert refined.rates[::50] == pytest.approx([1, 0.5, 0])


@pytest.mark.parametrize(
    ("optimizer", "norm", "power"), [("sgd", "grad_norm", 2), ("adamw", "grad_norm_l1", 1)]
)
def test_a_pilots_refined_rates_train_another_run(cli, train, optimizer, norm, power):
    pilot = train(
        "pilot",
        f"optimizer={optimizer}",
        "optimizer.lr=0.01",
        "trainer.duration=10",
        "trainer.log_grad_norm=true",
    )
    cli("refine", pilot, "--out", "rates.csv")
    weights = [value**-power for value in column(pilot, norm)]  # a tenth of this run is one update
    rates = [w * sum(weights[k + 1 :]) for k, w in enumerate(weights)]
    assert column(".", "lr", "rates.csv") == pytest.approx(
        [0.01 * rate / max(rates) for rate in rates]
    )
    run = train(
        "run",
        "scheduler=explicit",
        "scheduler.file=rates.csv",
        "scheduler.stretch=true",
        "scheduler.peak=0.5",
        "optimizer=sgd",
    )
    assert column(run, "lr")[::2] == pytest.approx([0.5 * rate / max(rates) for rate in rates])


def test_a_pilot_without_norms_is_refused(cli, train):
    refusal = cli("refine", train("pilot"), "--out=rates.csv", status=2)
    assert "trainer.log_grad_norm=true" in refusal.err


def test_the_shootout_runs_every_contender_at_each_peak():
    finish(spawn("out", *TINY, "peak=0.01,0.02", "seed=0", module="scripts.shootout"))
    rows = table("out/sweep/report.csv")
    assert len(rows) == 14
    assert {row["status"] for row in rows} == {"finished"}
    for row in rows:
        highest = max(column(Path("out/sweep", row["folders"]), "lr"))
        # The refined rates are stretched to this run's length, which may step over their peak.
        tolerance = 0.3 if row["contender"] == "refined" else 1e-9
        assert highest == pytest.approx(float(row["peak"]), rel=tolerance)
