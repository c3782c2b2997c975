"""Runs on the user's own torch datasets, both map-style and streams."""

import numpy as np
import pytest
import torch

from tests import user_code
from tests.data.feeds import as_if_begun_in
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


class PrivatelyNoisy(user_code.Line):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + np.random.default_rng().random(), y


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_private_generator_is_not_taken_for_an_edit(cli, split):
    noisy = f"data.{split}._target_=tests.data.test_datasets.PrivatelyNoisy"
    cli(*own(), noisy, *MLP, "hydra.run.dir=run", "trainer.stop_at=3")
    refusal = cli("resume", "run", status=2).err
    assert f"an example of the {split} set differs each time it is read" in refusal
    assert "has changed" not in refusal


class ToldOfEpochs(torch.utils.data.IterableDataset):
    """Each pass is one batch, whose targets are 100 times the epoch that the stream was told of."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([(torch.ones(3), torch.tensor(100.0 * self.epoch))] * 4)


@pytest.mark.parametrize(("began_in", "epochs"), [(2, [0, 0, 0]), (3, [0, 1, 2])])
def test_a_stream_in_an_older_folder_keeps_its_order(cli, monkeypatch, began_in, epochs):
    stream = "data.train._target_=tests.data.test_datasets.ToldOfEpochs"
    with monkeypatch.context() as older_release:
        if began_in == 2:  # it told no stream of its epochs
            older_release.setattr(ToldOfEpochs, "set_epoch", lambda self, epoch: None)
        cli(*own("Stream", duration=3), stream, *MLP, "hydra.run.dir=run", "trainer.stop_at=1")
    as_if_begun_in(began_in, "run")
    cli("resume", "run")
    assert [round(loss**0.5 / 100) for loss in column("run", "loss")] == epochs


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
