"""A compiled model is given batches of only a few lengths."""

import numpy as np
import pytest
import torch

from harness.data import Jsonl, TextTable
from harness.data.text.padding import rounded_length
from tests.data.feeds import CPU, as_if_begun_in, train_batches
from tests.pretrained.chats import write_jsonl
from tests.pretrained.conftest import tiny_gpt  # noqa: F401


def test_lengths_are_rounded_up_to_a_power_of_two_or_halfway_to_one():
    rounded = {length: rounded_length(length, 1000) for length in range(1, 1001)}
    assert set(rounded.values()) == {16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1000}
    assert [rounded[length] for length in (16, 17, 24, 25, 769)] == [16, 24, 24, 32, 1000]


@pytest.mark.parametrize("kind", ["jsonl", "text_table"])
def test_rounding_adds_only_padding(kind):
    import transformers

    transformers.ByT5Tokenizer().save_pretrained("bytes")
    lengths = np.random.default_rng(0).permutation(60) + 1
    write_jsonl("rows.jsonl", [{"text": "a" * n, "answer": "b" * (61 - n)} for n in lengths])
    settings = {
        "path": "rows.jsonl",
        "val_path": "rows.jsonl",
        "tokenizer": "bytes",
        "batch_size": 2,
    }
    if kind == "jsonl":
        source = Jsonl(**settings)
    else:
        source = TextTable(**settings, text="text", target="answer")
        source = source.with_defaults({"generates_text": True})
    plain = train_batches(source.load(0, CPU), 30)
    rounded = train_batches(source.with_defaults({"rounds_lengths": True}).load(0, CPU), 30)

    assert len({batch["labels"].shape for batch in plain}) > 15
    for batch, expected in zip(rounded, plain, strict=True):
        assert batch.keys() == expected.keys()
        for name, values in batch.items():
            assert values.shape[1] in (16, 24, 32, 48, 61)  # the longest row has 61 tokens
            length = expected[name].shape[1]
            assert torch.equal(values[:, :length], expected[name])
            assert (values[:, length:] == (-100 if name == "labels" else 0)).all()


@pytest.mark.parametrize(("began_in", "is_rounded"), [(2, False), (3, True)])
def test_a_compiled_run_rounds_unless_its_folder_is_older(
    cli,
    tiny_gpt,  # noqa: F811
    monkeypatch,
    began_in,
    is_rounded,
):
    rounded = []

    def note(length, limit):
        rounded.append(length)
        return limit

    monkeypatch.setattr(torch, "compile", lambda model, **options: model)
    cli(*tiny_gpt, "trainer.compile=true", "trainer.stop_at=1", "hydra.run.dir=run")
    as_if_begun_in(began_in, "run")
    monkeypatch.setattr("harness.data.text.padding.rounded_length", note)
    cli("resume", "run")
    assert bool(rounded) == is_rounded
