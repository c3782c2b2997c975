"""Where workers are not forked, those of evaluations persist, and give the same batches."""

import multiprocessing
import os
from functools import partial

import numpy as np
import pytest
import torch

from harness.data import Datasets
from harness.data.workers import keeping_workers
from harness.engine.feed import BatchSplit
from tests.data.feeds import CPU, eval_batches


class Noisy(torch.utils.data.Dataset):
    """Each example is a random number. It leaves a file for each worker process that reads it."""

    def __init__(self, is_private):
        self.generator = np.random.default_rng(0) if is_private else np.random

    def __len__(self):
        return 10

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            os.close(os.open(f"{os.getpid()}.worker", os.O_CREAT))
        return self.generator.random()


@pytest.fixture
def as_under_spawn(monkeypatch):
    """The workers are still forked, since each real one would take seconds to start."""
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none: "spawn")


def make_feed(is_private=False):
    sets = {name: Noisy(is_private) for name in ("train", "val", "test")}
    return Datasets(**sets, batch_size=4, workers=1).load(0, CPU)


def three_evaluations(feed):
    next(feed.evaluate("val", BatchSplit(micro_batch_size=1)))  # as a check does, and leaves it
    return [torch.cat(eval_batches(feed, split)).tolist() for split in ("val", "test", "val")]


@pytest.mark.parametrize("is_private", [False, True])
def test_workers_persist_unless_that_would_change_a_batch(
    as_under_spawn, tmp_path, caplog, is_private
):
    caplog.set_level("INFO", "harness")
    expected = three_evaluations(make_feed(is_private))
    workers_before = len(list(tmp_path.glob("*.worker")))
    assert workers_before == 4

    children = set(multiprocessing.active_children())
    with keeping_workers():
        feed = make_feed(is_private)
        assert three_evaluations(feed) == expected
    assert len(list(tmp_path.glob("*.worker"))) - workers_before == (5 if is_private else 1)
    assert caplog.text.count("every evaluation starts new workers") == int(is_private)
    assert set(multiprocessing.active_children()) <= children


def test_a_batch_that_has_no_checksum_is_evaluated_all_the_same(as_under_spawn):
    rows = [torch.ones(length) for length in (1, 2, 3)]
    collate = partial(torch.nested.nested_tensor, layout=torch.jagged)
    source = Datasets(train=[torch.zeros(1)], val=rows, collate=collate, workers=1)
    with keeping_workers():
        (batch,) = eval_batches(source.load(0, CPU))
    assert [len(row) for row in batch.unbind()] == [1, 2, 3]


def test_an_evaluation_may_begin_inside_another(as_under_spawn):
    with keeping_workers():
        feed = make_feed()
        expected = torch.cat(eval_batches(feed)).tolist()
        outer = []
        for batch, _ in feed.evaluate("val", BatchSplit()):
            outer += batch.tolist()
            assert torch.cat(eval_batches(feed)).tolist() == expected
    assert outer == expected
