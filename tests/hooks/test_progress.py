"""The progress lines that a run prints."""

import re
from statistics import fmean

import pytest

from tests.support import column


def test_the_last_line_gives_the_mean_of_the_last_twenty_losses(train):
    train("run", "trainer.duration=30")
    shown = float(re.findall(r"step 30/30 .* loss (\S+)", train.said.out)[0])
    assert shown == pytest.approx(fmean(column("run", "loss")[10:]), abs=1e-4)
