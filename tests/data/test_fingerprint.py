import datetime
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from harness.data import Datasets
from tests.formats import code


@dataclass
class Row:
    value: object


KINDS = {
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
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_value_is_seen(kind):
    def checksum(n):
        rows = [(torch.ones(2), KINDS[kind](n), object())]
        return Datasets(train=rows, val=rows).load(0, torch.device("cpu")).info.examples_checksum

    assert checksum(1) == checksum(1) != checksum(2)


def test_a_changed_string_refuses_a_resume(cli, monkeypatch):
    sets = [f"data.{split}={{_target_:tests.formats.code.Padded}}" for split in ("train", "val")]
    model = ["model=custom", "model._target_=tests.formats.code.Bigram", "task=next_token"]
    cli("data=dataset", *sets, *model, "trainer.stop_at=2", "hydra.run.dir=run")
    row = code.Padded.__getitem__
    monkeypatch.setattr(code.Padded, "__getitem__", lambda *at: row(*at) | {"name": "other"})
    assert "data: the content has changed" in cli("resume", "run", status=2).err
