"""`assert_same_run`, on which every test of resuming rests, fails when it should."""

import shutil

import pytest
import torch

from tests.support import assert_same_run, checkpoints, last


def test_runs_differ_if_any_checkpoint_key_does_but_those_that_describe_the_launch(train):
    run = train("run")
    copy = shutil.copytree(run, "copy")
    state = last(run)
    for key in [*state, "a_key_of_a_later_version"]:
        torch.save(state | {key: "changed"}, checkpoints(copy)[-1])
        if key in ("config", "started_hooks", "signatures", "cost"):
            assert_same_run(run, copy)
        else:
            with pytest.raises(AssertionError, match=f"last checkpoint.{key}"):
                assert_same_run(run, copy)
