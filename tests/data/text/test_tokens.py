"""Shards of token ids."""

import os
from pathlib import Path

import numpy as np
import pytest

from harness import InputError
from harness.data import Tokens
from tests.data.feeds import CPU, eval_batches, train_batches, window_starts
from tests.support import assert_same_run, result


@pytest.fixture(autouse=True)
def _shards():
    """Write raw, .npy and llm.c shards, in which the tokens count up.

    The name of their folder could be mistaken for a glob pattern.
    """
    Path("s[1]").mkdir()
    np.arange(0, 42, dtype="uint16").tofile("s[1]/a.bin")
    np.save("s[1]/b.npy", np.arange(100, 121, dtype="uint16"))
    header = np.zeros(256, "int32")
    header[:3] = [20240520, 1, 9]  # llm.c's magic number, its version, and the number of tokens
    Path("s[1]/c.bin").write_bytes(header.tobytes() + np.arange(200, 209, dtype="uint16").tobytes())
    np.arange(300, 341, dtype="uint16").tofile("s[1]/val.bin")


def load(**settings):
    usual = {"path": "s[1]/*", "dtype": "uint16", "context": 4, "vocab_size": 400, "batch_size": 5}
    return Tokens(**usual | settings).load(0, CPU)


def test_an_epoch_has_each_window_of_the_training_shards_once():
    feed = load(val_path="s[1]/val.bin", val_limit=5)
    first_epoch = window_starts(train_batches(feed, 4))
    second_epoch = window_starts(train_batches(feed, 4, start=4))
    assert first_epoch != second_epoch
    every_window = [*range(0, 40, 4), *range(100, 120, 4), 200, 204]
    assert sorted(first_epoch) == sorted(second_epoch) == every_window
    assert window_starts(eval_batches(feed)) == [300, 308, 316, 324, 332]


def test_without_a_val_path_the_end_validates():
    assert window_starts(eval_batches(load(val_fraction=0.1))) == [328, 332, 336]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"dtype": None}, "dtype: is required"),
        ({"vocab_size": 110}, "b.npy holds the token 110"),
        ({"path": "s[1]/a.bin", "dtype": "uint32", "vocab_size": 65536}, "Are data.dtype and"),
        ({"path": "s[1]/a.bin", "dtype": "uint8"}, "too narrow"),
        ({"path": "s[1]/x*"}, "no shard fits"),
    ],
)
def test_shards_that_would_be_misread_are_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        load(val_fraction=0.2, **settings)


def test_a_run_on_shards_resumes_exactly(cli):
    overrides = [
        "data=tokens",
        "data.path=s[1]",
        "data.dtype=uint16",
        "data.context=4",
        "data.vocab_size=400",
        "data.batch_size=4",
        "data.val_fraction=0.2",
        "+data.extra_val.late=s[1]/val.bin",
        "model.width=8",
        "trainer.duration=160tokens",
    ]
    cli(*overrides, "hydra.run.dir=straight")
    cli(*overrides, "trainer.stop_at=3", "hydra.run.dir=run")
    cli("resume", "run")
    assert_same_run("run", "straight")
    assert result("run")["step"] == 11
    assert "val_late_loss" in result("run")["metrics"]


def overwrite(path):
    np.zeros(42, "uint16").tofile(path)
    os.utime(path, ns=(0, 0))  # a file system's clock may not have ticked since the shard was made


@pytest.mark.parametrize("damage", [overwrite, lambda path: os.truncate(path, 10), os.remove])
def test_a_shard_that_changes_under_a_run_stops_it(damage):
    feed = load(val_path="s[1]/val.bin")
    damage("s[1]/a.bin")
    with pytest.raises(InputError, match=r"data\.path: .*a\.bin has changed during the run"):
        train_batches(feed, 4)


@pytest.mark.parametrize(("name", "cause"), [("c.bin", "has 7 of its 9 tokens"), ("b.npy", "size")])
def test_a_shard_that_is_shorter_than_its_header_says_is_refused(name, cause):
    path = Path("s[1]", name)
    os.truncate(path, path.stat().st_size - 4)
    with pytest.raises(InputError, match=f"{name}: .*{cause}"):
        load(val_path="s[1]/val.bin")


def test_a_validation_shard_that_is_a_copy_of_a_training_one_gets_a_warning(caplog):
    ids = np.random.default_rng(0).integers(400, size=(2, 321), dtype="uint16")
    ids[0].tofile("train.bin")
    ids[1].tofile("other.bin")
    ids[0].tofile("copy.bin")
    load(path="train.bin", val_path="other.bin")
    assert not caplog.text
    load(path="train.bin", val_path="copy.bin")
    assert "about 320 of the 321 validation tokens are also training text" in caplog.text
