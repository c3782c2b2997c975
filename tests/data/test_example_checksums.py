"""A change to a dataset's examples is noticed, whatever they are made of."""

import datetime
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from harness.data import Datasets
from tests.data.feeds import CPU
from tests.formats import code


@dataclass
class Row:
    value: object


VALUE_MAKERS = {
    "text": lambda n: f"row {n}",
    "bytes": lambda n: bytes([n]),
    "a large token": lambda n: torch.tensor([50_000 + n]),
    "a large integer": lambda n: 10**12 + n,
    "a key": lambda n: {f"key{n}": 1},
    "an image": lambda n: Image.new("RGB", (2, 2), (n, 0, 0)),
    "a dataclass": lambda n: Row([Row(n)]),
    "strings in an array": lambda n: np.array([str(n)]),
    "objects in an array": lambda n: np.array([{"a": n}]),
    "a set": lambda n: {"a", str(n)},
    "a path": lambda n: Path(str(n)),
    "a date": lambda n: datetime.date(2000, 1, n),
    "a sparse tensor": lambda n: torch.tensor([0.0, n]).to_sparse(),
    "a complex tensor": lambda n: torch.tensor([1j * n]),
    "none": lambda n: [None] * n,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", VALUE_MAKERS)
def test_every_kind_of_value_is_seen(kind):
    def checksum(n):
        # Each `object()` has another address, which must not count as a change.
        examples = [(torch.ones(2), VALUE_MAKERS[kind](n), object())]
        return Datasets(train=examples, val=examples).load(0, CPU).info.examples_checksum

    assert checksum(1) == checksum(1)
    assert checksum(1) != checksum(2)


def test_a_changed_string_refuses_a_resume(cli, monkeypatch):
    sets = [f"data.{split}={{_target_:tests.formats.code.Padded}}" for split in ("train", "val")]
    model = ["model=custom", "model._target_=tests.formats.code.Bigram", "task=next_token"]
    cli("data=dataset", *sets, *model, "trainer.stop_at=2", "hydra.run.dir=run")
    get_example = code.Padded.__getitem__

    def get_renamed_example(dataset, index):
        return get_example(dataset, index) | {"name": "other"}

    monkeypatch.setattr(code.Padded, "__getitem__", get_renamed_example)
    assert "data: the content has changed" in cli("resume", "run", status=2).err
