"""Shards of token ids."""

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
