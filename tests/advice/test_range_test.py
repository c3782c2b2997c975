"""The learning-rate range test, and the peak that it suggests."""

import math
import re
import shlex
from pathlib import Path

import pytest

from harness.advice.range_test import moving_median, suggest_peak
from tests.support import column, result


def test_the_suggestion_is_a_tenth_of_the_rate_at_which_the_loss_leaves_its_valley():
    rates = [k / 100 for k in range(50)]
    losses = [3.0] * 10 + [1.0] * 20 + [1.1] * 10 + [2.0] * 10
    assert suggest_peak(rates, losses, smooth=losses, planned=50) == 0.04


@pytest.mark.parametrize(
    ("losses", "reason"),
    [
        ([2.3, 9], "at once"),
        ([2.3 + 0.1 * math.sin(k * k) for k in range(99)], "never fell"),
        ([2 - k / 60 for k in range(99)], "higher --end"),
    ],
)
def test_a_curve_that_supports_no_suggestion_gets_none(losses, reason):
    rates = [1e-4 * 1.1**k for k in range(len(losses))]
    assert reason in suggest_peak(rates, losses, moving_median(losses, 5), planned=99)


@pytest.mark.parametrize(
    ("overrides", "key"),
    [(["optimizer=sgd"], "optimizer.lr"), (["scheduler=noam"], "scheduler.peak")],
)
def test_the_range_test_gives_a_range_and_a_search_that_trains(cli, overrides, key):
    out = cli("find-lr", "model=mlp", *overrides, "hydra.run.dir=range").out
    rates = column("range", "lr", "find_lr.csv")
    assert rates == pytest.approx([1e-5 * 1e6 ** (k / 299) for k in range(len(rates))])
    low, high = map(float, re.search(rf"{key} between (\S+) and (\S+)\.\n", out).groups())
    assert Path("range/find_lr.png").exists()

    suggested_arguments = shlex.split(out.splitlines()[-1])[3:]  # after `python -m harness`
    assert suggested_arguments[0] == "tune"
    assert low < float(suggested_arguments[-1].removeprefix(f"{key}=")) < high
    cli(*suggested_arguments, "trainer.duration=200", "hydra.sweep.dir=tuned")
    assert result("tuned/final")["metrics"]["val_accuracy"] > 0.93
