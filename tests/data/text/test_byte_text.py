"""A text file whose bytes are the tokens."""

import gzip
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from harness.data import Text
from tests.data.feeds import (
    CPU,
    PIXELS,
    eval_batches,
    only_eval_batch,
    train_batches,
    window_starts,
)
from tests.support import column, result


def test_text_windows_predict_the_next_byte_and_never_cross_into_validation():
    Path("text").write_bytes(bytes(range(203)))
    source = Text(path="text", context=8, batch_size=99, val_fraction=0.25)
    feed = source.load(0, CPU)
    val_inputs, val_targets = only_eval_batch(feed)
    assert torch.equal(val_inputs + 1, val_targets)

    shifts = set()
    for inputs, targets in train_batches(feed, 100):  # each batch is a whole epoch
        assert torch.equal(inputs + 1, targets)
        assert targets.max() < val_inputs.min()
        assert len(inputs.unique()) == 8 * source.train_size()
        shifts.add(inputs.min().item())
    assert shifts == set(range(8))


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
    assert metrics["val_loss"] < 1
    assert metrics["val_perplexity"] == math.exp(metrics["val_loss"])


def test_val_limit_takes_evenly_spaced_windows():
    Path("text").write_bytes(bytes(range(101)))
    source = Text(path="text", context=4, val_fraction=0.25, val_limit=3, extra_val={"all": "text"})
    feed = source.load(0, CPU)
    assert window_starts(eval_batches(feed, "val")) == [76, 84, 92]
    assert window_starts(eval_batches(feed, "val_all")) == [0, 32, 64]


def test_a_long_validation_is_warned_of(cli):
    Path("book.txt").write_text("abcd" * 2100)
    overrides = [
        "data=text",
        "data.path=book.txt",
        "data.context=4",
        "data.batch_size=1",
        "model.width=4",
        "trainer.duration=2",
    ]
    assert "set data.val_limit" in cli(*overrides).err
    assert not cli(*overrides, "data.val_limit=9").err


TEXT = "Ça va très bien. " * 30


@pytest.mark.parametrize(
    ("content", "is_text"),
    [
        (TEXT.encode(), True),
        (gzip.compress(PIXELS.tobytes()), False),
        (TEXT.encode("utf-16"), False),
        (TEXT.encode("cp1252"), False),
        (np.arange(100, dtype=np.uint16).tobytes(), False),
    ],
    ids=["utf-8", "gzip", "utf-16", "cp1252", "token ids"],
)
def test_bytes_that_are_not_text_get_a_warning(caplog, content, is_text):
    Path("text").write_bytes(content)
    Text(path="text", context=4).load(0, CPU)
    assert ("is not UTF-8 text" not in caplog.text) == is_text
