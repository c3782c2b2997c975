"""A stream goes on exactly where it paused, however it keeps its own state."""

from itertools import islice

import pytest
import torch

from harness.data import Datasets
from harness.engine.feed import BatchSplit
from tests.data.feeds import CPU


def hugging_face_stream(length=6, shards=2):
    import datasets

    return datasets.Dataset.from_dict({"x": range(length)}).to_iterable_dataset(shards)


def shuffled_stream():
    return hugging_face_stream().shuffle(seed=0, buffer_size=3)


class NeverRewinds(torch.utils.data.IterableDataset):
    """A stream of six examples that does not go back to its start by itself."""

    position = 0

    def __iter__(self):
        while self.position < 6:
            self.position += 1
            yield {"x": self.position - 1}

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class NewEachPass(NeverRewinds):
    """A stream in which each pass has six examples of its own."""

    def __iter__(self):
        for _ in range(6 - self.position % 6):
            self.position += 1
            yield {"x": self.position - 1}


def read(stream, batch_size, updates, step=0, position=None):
    """Return the examples of some updates of a new feed, and the position after them."""
    feed = Datasets(train=stream, val=[{"x": 0}], batch_size=batch_size).load(0, CPU)
    examples = []
    for update in islice(feed.train(step, position, BatchSplit()), updates):
        batch, _ = update.micro_batches[0]
        examples += batch["x"].tolist()
        position = update.position()
    return examples, position


# For each kind: what makes the stream, and its first four passes. None leaves them to set_epoch.
STREAMS = {
    "hugging face": (hugging_face_stream, None),
    "shuffled": (shuffled_stream, None),
    "never rewinds": (NeverRewinds, [0, 1, 2, 3, 4, 5] * 4),
    "new each pass": (NewEachPass, list(range(24))),
}


@pytest.mark.parametrize("pauses", [[1], [2], [3], [4], [2, 1], [3, 3], [2, 2, 2]])
@pytest.mark.parametrize("name", STREAMS)
def test_a_resumed_stream_goes_on_and_then_starts_from_its_top(name, pauses):
    make_stream, expected = STREAMS[name]
    if expected is None:
        expected = []
        stream = make_stream()
        for epoch in range(4):
            stream.set_epoch(epoch)
            expected += [row["x"] for row in stream]

    examples = []
    step = 0
    position = None
    for updates in [*pauses, 12 - sum(pauses)]:
        new_examples, position = read(make_stream(), 2, updates, step, position)
        examples += new_examples
        step += updates
    assert examples == expected


@pytest.mark.parametrize("buffer", [1, 50, 300])
@pytest.mark.parametrize("pause", [4, 26, 40])
def test_a_long_stream_resumes_whatever_its_state_leaves_out(buffer, pause):
    def make_stream():
        return hugging_face_stream(450, shards=3).shuffle(seed=0, buffer_size=buffer)

    uninterrupted, _ = read(make_stream(), 10, pause + 10)
    before, position = read(make_stream(), 10, pause)
    after, _ = read(make_stream(), 10, 10, pause, position)
    assert before + after == uninterrupted
