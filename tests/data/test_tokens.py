from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from harness import InputError
from harness.data import Text, Tokens
from harness.data.order import ComputedOrder
from harness.engine.feed import BatchSplit
from tests.support import assert_same_run, result

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _shards():
    """Each token is its own position, in shards of three kinds."""
    Path("s[1]").mkdir()
    np.arange(0, 42, dtype="uint16").tofile("s[1]/a.bin")
    np.save("s[1]/b.npy", np.arange(100, 121, dtype="uint16"))
    header = np.array([20240520, 1, 9, *[0] * 253], "int32").tobytes()
    Path("s[1]/c.bin").write_bytes(header + np.arange(200, 209, dtype="uint16").tobytes())
    np.arange(300, 341, dtype="uint16").tofile("s[1]/val.bin")


def feed(**settings):
    usual = {"path": "s[1]/*", "dtype": "uint16", "context": 4, "vocab_size": 400, "batch_size": 5}
    return Tokens(**usual | settings).load(0, CPU)


def starts(batches):
    pairs = [batch for batch, _ in batches]
    assert all(torch.equal(x + 1, y) and torch.equal(x[:, 1:], y[:, :-1]) for x, y in pairs)
    return torch.cat([x[:, 0] for x, _ in pairs]).tolist()


def test_an_epoch_has_each_window_of_the_training_shards_once():
    own = feed(val_path="s[1]/val.bin", val_limit=5)
    epochs = [
        starts(u.micro_batches[0] for u in islice(own.train(k, None, BatchSplit()), 4))
        for k in (0, 4)
    ]
    assert epochs[0] != epochs[1]
    assert (
        sorted(epochs[0]) == sorted(epochs[1]) == [*range(0, 40, 4), *range(100, 120, 4), 200, 204]
    )
    assert starts(own.evaluate("val", BatchSplit())) == [300, 308, 316, 324, 332]


def test_without_a_val_path_the_end_validates():
    assert starts(feed(val_fraction=0.1).evaluate("val", BatchSplit())) == [328, 332, 336]


@given(size=st.integers(1, 3000), seed=st.integers(0, 99), cut=st.integers(0, 3000))
def test_a_computed_order_is_a_permutation(size, seed, cut):
    order = ComputedOrder([seed], size)
    assert sorted([*order[:cut], *order[cut : size + 9]]) == list(range(size))


def test_a_computed_order_of_a_trillion_is_spread_evenly():
    from scipy.stats import kstest

    first = ComputedOrder([0], 10**12)[:5000] / 1e12
    assert (
        kstest(first, "uniform").pvalue > 0.01
        and abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.05
    )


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
        feed(val_fraction=0.2, **settings)


def test_a_run_on_shards_resumes_exactly(cli):
    settings = [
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
    cli(*settings, "hydra.run.dir=straight")
    cli(*settings, "trainer.stop_at=3", "hydra.run.dir=run")
    cli("resume", "run")
    assert_same_run("run", "straight")
    assert result("run")["step"] == 11 and "val_late_loss" in result("run")["metrics"]


def test_a_texts_validation_is_capped_evenly_and_a_long_one_is_warned_of(cli):
    Path("book.txt").write_bytes(bytes(range(101)))
    own = Text(
        path="book.txt", context=4, val_fraction=0.25, val_limit=3, extra_val={"all": "book.txt"}
    ).load(0, CPU)
    assert starts(own.evaluate("val", BatchSplit())) == [76, 84, 92]
    assert starts(own.evaluate("val_all", BatchSplit())) == [0, 32, 64]
    Path("book.txt").write_text("abcd" * 2100)
    settings = [
        "data=text",
        "data.path=book.txt",
        "data.context=4",
        "data.batch_size=1",
        "model.width=4",
        "trainer.duration=2",
    ]
    assert "set data.val_limit" in cli(*settings).err and not cli(*settings, "data.val_limit=9").err
