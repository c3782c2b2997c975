"""The progress lines that a run prints."""

import re
from statistics import fmean

import pytest

from tests.support import column


@pytest.mark.parametrize(("updates", "averaged"), [(5, 1), (30, 3), (220, 20)])
def test_the_last_line_gives_the_mean_of_the_latest_losses(train, updates, averaged):
    train("run", f"trainer.duration={updates}", "trainer.eval_every=null")
    shown = float(re.findall(rf"step {updates}/{updates} .* loss (\S+)", train.said.out)[0])
    assert shown == pytest.approx(fmean(column("run", "loss")[-averaged:]), abs=1e-4)
