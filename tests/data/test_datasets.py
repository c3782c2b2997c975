"""Runs on the user's own torch datasets, both map-style and streams."""

import pytest
import torch

from tests import user_code
from tests.support import assert_same_run, column, finish, hook, own, spawn

MLP = ["task=regression", "model=mlp", "model.dropout=0.1"]


@pytest.mark.parametrize("as_dict", ["false", "true"])
def test_random_transforms_repeat_whatever_the_workers_and_pauses(cli, as_dict):
    overrides = [*own(f"Line,size:22,as_dict:{as_dict}", f"Line,size:9,as_dict:{as_dict}"), *MLP]
    if as_dict == "true":  # the input's shape can't be told from a dict
        overrides.append("+model.input_shape=[3]")
    cli(*overrides, "hydra.run.dir=straight")
    cli(*overrides, "hydra.run.dir=paused", "data.workers=2", "trainer.stop_at=8")
    cli("resume", "paused", "data.workers=1")
    assert_same_run("paused", "straight")


def test_a_collate_function_and_a_model_that_returns_its_loss(cli):
    model = [
        "task=own_loss",
        "model=custom",
        "model._target_=tests.user_code.SelfScoring",
        "+model.in_features=3",
        "+model.out_features=1",
    ]
    collate = "data.collate={_target_:tests.user_code.doubled,_partial_:true}"
    cli(*own(duration=300), *model, collate, "trainer.micro_batch_size=3", "hydra.run.dir=run")
    weights = torch.load("run/checkpoints/step-00000300.pt")["model"]["weight"]
    assert weights[0].tolist() == pytest.approx([2, 2, 2], abs=0.1)  # the inputs are noisy


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("stream", ["Stream", "SeekingStream"])
def test_a_stream_resumes_exactly(cli, stream, workers):
    overrides = [*own(stream), *MLP, f"data.workers={workers}"]
    cli(*overrides, "hydra.run.dir=straight")
    cli(*overrides, "hydra.run.dir=paused", "trainer.stop_at=3")
    cli("resume", "paused", "trainer.stop_at=11")
    user_code.SeekingStream.produced = 0
    cli("resume", "paused")
    assert_same_run("paused", "straight")
    if (stream, workers) == ("SeekingStream", 0):
        # The last resume reads the 21 examples since the anchor, and 12 for its three updates.
        assert user_code.SeekingStream.produced == 33
    else:
        assert user_code.SeekingStream.produced == 0


def test_a_stream_has_no_epochs(cli):
    outcome = cli(*own("Stream", duration="2ep"), *MLP, status=2)
    assert "trainer.duration: needs epochs, and the data has no known length" in outcome.err


def test_a_dataset_that_changed_is_noticed(cli, monkeypatch):
    cli(*own(), *MLP, "hydra.run.dir=run", "trainer.stop_at=3")
    monkeypatch.setattr(user_code, "noise", lambda: 1.0)
    assert "data: the content has changed" in cli("resume", "run", status=2).err


def test_an_error_in_a_worker_ends_the_process():
    process = spawn(*own("Unreadable,size:22"), *MLP, "data.workers=1")
    assert "row 5 is gone" in finish(process, status=1)


def test_a_hook_may_unfreeze_parameters_and_record_any_kind_of_number(cli):
    overrides = [
        *own(),
        "task=regression",
        "model=custom",
        "model._target_=tests.user_code.Frozen",
        hook("Unfreeze"),
    ]
    cli(*overrides, "hydra.run.dir=straight")
    cli(*overrides, "hydra.run.dir=paused", "trainer.stop_at=6")
    cli("resume", "paused")
    assert_same_run("paused", "straight")
    assert column("paused", "late") == [0] * 3 + [1] * 11
