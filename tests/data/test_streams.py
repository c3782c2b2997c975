from itertools import islice

import pytest
import torch

from harness.data import Datasets
from harness.engine.feed import BatchSplit


def hugging_face():
    import datasets

    return datasets.Dataset.from_dict({"x": range(6)}).to_iterable_dataset(2)


class Unwinding(torch.utils.data.IterableDataset):
    """It never goes back to its top by itself."""

    position = 0

    def __iter__(self):
        while self.position < 6:
            self.position += 1
            yield {"x": self.position - 1}

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Turning(Unwinding):
    """Each pass has its own order."""

    def __iter__(self):
        for _ in range(6 - self.position % 6):
            self.position += 1
            yield {"x": self.position - 1}


STREAMS = {
    "hugging face": (hugging_face, [0, 1, 2, 3, 4, 5] * 4),
    "shuffled": (lambda: hugging_face().shuffle(seed=0, buffer_size=3), None),
    "unwinding": (Unwinding, [0, 1, 2, 3, 4, 5] * 4),
    "turning": (Turning, [*range(24)]),
}


@pytest.mark.parametrize("pauses", [[1], [2], [3], [4], [2, 1], [3, 3], [2, 2, 2]])
@pytest.mark.parametrize("name", STREAMS)
def test_a_resumed_stream_goes_on_and_then_starts_from_its_top(name, pauses):
    make, expected = STREAMS[name]
    expected = expected or [row["x"] for row in make()] * 4
    seen, position = [], None
    for count in [*pauses, 12 - sum(pauses)]:
        feed = Datasets(train=make(), val=[{"x": 0}], batch_size=2).load(0, torch.device("cpu"))
        for update in islice(feed.train(len(seen) // 2, position, BatchSplit()), count):
            seen += update.micro_batches[0][0]["x"].tolist()
            position = update.position()
    assert seen == expected


@pytest.mark.parametrize("buffer", [1, 50, 300])
@pytest.mark.parametrize("pause", [4, 26, 40])
def test_a_long_stream_resumes_whatever_its_state_leaves_out(buffer, pause):
    import datasets

    def read(step, position, count):
        stream = datasets.Dataset.from_dict({"x": range(450)}).to_iterable_dataset(3)
        data = Datasets(
            train=stream.shuffle(seed=0, buffer_size=buffer), val=[{"x": 0}], batch_size=10
        )
        updates = list(
            islice(data.load(0, torch.device("cpu")).train(step, position, BatchSplit()), count)
        )
        return [update.micro_batches[0][0]["x"].tolist() for update in updates], updates[
            -1
        ].position()

    assert read(pause, read(0, None, pause)[1], 10)[0] == read(0, None, pause + 10)[0][pause:]
