import math
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

from harness.data import Text
from harness.engine.feed import BatchSplit
from tests import user_code
from tests.support import assert_same_run, column, finish, hook, own, result, spawn

MLP = ["task=regression", "model=mlp", "model.dropout=0.1"]


@pytest.mark.parametrize("as_dict", ["false", "true"])
def test_random_transforms_repeat_whatever_the_workers_and_pauses(cli, as_dict):
    sets = own(f"Line,size:22,as_dict:{as_dict}", f"Line,size:9,as_dict:{as_dict}")
    model = [*MLP, "+model.input_shape=[3]"] if as_dict == "true" else MLP
    cli(*sets, *model, "hydra.run.dir=straight")
    cli(*sets, *model, "hydra.run.dir=paused", "data.workers=2", "trainer.stop_at=8")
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
    # 12 for the updates, and those since the anchor, which is the pass's second of 22 or more.
    assert user_code.SeekingStream.produced == (
        33 if (stream, workers) == ("SeekingStream", 0) else 0
    )


def test_a_stream_has_no_epochs(cli):
    said = cli(*own("Stream", duration="2ep"), *MLP, status=2)
    assert "trainer.duration: needs epochs, and the data has no known length" in said.err


def test_a_dataset_that_changed_is_noticed(cli, monkeypatch):
    cli(*own(), *MLP, "hydra.run.dir=run", "trainer.stop_at=3")
    monkeypatch.setattr(user_code, "noise", lambda: 1.0)
    assert "data: the content has changed" in cli("resume", "run", status=2).err


def test_float_targets_are_regressed_without_broadcasting(cli):
    x = np.random.default_rng(0).normal(size=(200, 2))
    np.savez("line.npz", x_train=x, y_train=x @ [3, -1], x_test=x, y_test=x @ [3, -1])
    cli(
        "data=arrays",
        "data.path=line.npz",
        "task=regression",
        "model=mlp",
        "model.depth=0",
        "optimizer=sgd",
        "trainer.duration=200",
        "hydra.run.dir=run",
    )
    assert result("run")["metrics"]["val_loss"] < 1e-4


def test_text_windows_predict_the_next_byte_and_never_cross_into_validation():
    Path("text").write_bytes(bytes(range(203)))
    source = Text(path="text", context=8, batch_size=99, val_fraction=0.25)
    feed = source.load(0, torch.device("cpu"))
    (((held, held_next), _),) = feed.evaluate("val", BatchSplit())
    assert torch.equal(held + 1, held_next)
    starts = set()
    for update in islice(feed.train(0, None, BatchSplit()), 100):
        x, y = update.micro_batches[0][0]
        assert (
            torch.equal(x + 1, y)
            and y.max() < held.min()
            and len(x.unique()) == 8 * source.train_size()
        )
        starts.add(x.min().item())
    assert starts == set(range(8))


def test_gpt_learns_a_text_for_a_length_in_tokens(cli):
    Path("text").write_text("the quick brown föx jumps. " * 200, "utf-8")
    cli(
        "data=text",
        "data.path=text",
        "model.width=32",
        "model.depth=1",
        "data.context=16",
        "data.batch_size=8",
        "trainer.duration=8192tokens",
        "optimizer.lr=0.01",
        "hydra.run.dir=run",
    )
    metrics = result("run")["metrics"]
    # 512 windows are an epoch of 313, in 40 updates, and 199 more in 25.
    assert len(column("run", "lr")) == 65
    assert metrics["val_loss"] < 1 and metrics["val_perplexity"] == math.exp(metrics["val_loss"])


def test_an_error_in_a_worker_ends_the_process():
    assert "row 5 is gone" in finish(spawn(*own("Unreadable,size:22"), *MLP, "data.workers=1"), 1)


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
