"""An optimizer's state follows its weights into another memory layout."""

import pytest

from tests.commands import all_on_two_ranks
from tests.support import column

RESNET = [
    "model=resnet",
    "model.depth=8",
    "data.limit=16",
    "data.batch_size=4",
    "trainer.duration=6",
    "trainer.device=cpu",
    "optimizer.lr=0.001",
    "optimizer.eps=0.001",  # so that rounding can't turn a tiny gradient into a whole step
]


@pytest.mark.parametrize("channels_last", [True, False])
def test_a_branch_into_the_other_layout_has_the_same_losses(cli, channels_last):
    settings = [*RESNET, f"data.channels_last={channels_last}"]
    cli(*settings, "hydra.run.dir=straight")
    cli(*settings, "trainer.stop_at=3", "hydra.run.dir=run")
    cli("branch", "run", f"data.channels_last={not channels_last}", "hydra.run.dir=child")
    assert column("child", "loss") == pytest.approx(column("straight", "loss"), rel=1e-4)


def test_a_sharded_run_resumes_without_shards_as_in_their_layout(cli):
    sharded = [*RESNET, "trainer.shard=true", "trainer.stop_at=3", "hydra.run.dir=run"]
    all_on_two_ranks(sharded)
    unsharded = "trainer.shard=null"
    cli("branch", "run", unsharded, "data.channels_last=false", "hydra.run.dir=expected")
    cli("resume", "run", unsharded)
    assert column("run", "loss") == pytest.approx(column("expected", "loss"), rel=1e-4)
