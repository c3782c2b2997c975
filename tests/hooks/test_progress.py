import re
from statistics import fmean

import pytest

from tests.support import TINY, column


def test_the_last_line_gives_the_mean_of_the_last_twenty_losses(cli):
    said = cli(*TINY, "trainer.duration=30", "hydra.run.dir=run")
    shown = float(re.findall(r"step 30/30 .* loss (\S+)", said.out)[0])
    assert shown == pytest.approx(fmean(column("run", "loss")[10:]), abs=1e-4)
