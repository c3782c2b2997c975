"""Batch norm can't train on one example, and a run that would come to that is refused."""

import pytest

from tests.support import result

NORM = "model.batch_norm=true"


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["data.limit=37"], "data.batch_size: an epoch's last batch, 1 of the 37"),
        (["data.batch_size=1"], "data.batch_size: a batch"),
        (["trainer.micro_batch_size=1"], "trainer.micro_batch_size: a batch"),
        (["data.limit=39", "trainer.micro_batch_size=2"], "trainer.micro_batch_size: an epoch's"),
    ],
)
def test_a_lone_example_under_batch_norm_is_refused_before_training(train, overrides, key):
    run = train("run", NORM, *overrides, status=2)
    assert key in train.said.err
    assert not run.exists()


@pytest.mark.parametrize(
    "overrides",
    [[], [NORM, "trainer.duration=9"], ["model=resnet", "model.depth=8"]],
    ids=["no norm", "never reached", "feature maps"],
)
def test_a_lone_example_trains_where_torch_allows_it(train, overrides):
    assert result(train("run", "data.limit=37", *overrides))["status"] == "finished"
