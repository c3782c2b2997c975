from pathlib import Path

import pytest

from harness.store import curves


@pytest.mark.pictures
def test_a_picture_shows_nothing_of_the_job_before(train):
    groups = "+optimizer.groups={head:{match:head.*,lr_scale:10}}"
    curves._panels.cache_clear()
    train("first")
    train("other", groups, "optimizer.lr=0.3", "trainer.duration=50")
    train("again")
    assert Path("again/curves.png").read_bytes() == Path("first/curves.png").read_bytes()
