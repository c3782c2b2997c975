"""A column of text trains a classifier or a sequence-to-sequence model, as in their own loops."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.pretrained.chats import make_tokenizer
from tests.support import column, result

TEXTS = [f"{'cat' if n % 2 else 'dog'} {n}" + "." * 150 * (n == 3) for n in range(8)]
PETS = ["meow" if n % 2 else "Bark" for n in range(8)]
DATA = ["data=text_table", "data.path=pets.csv", "data.val_path=pets.csv", "data.text=text"]
DATA += ["data.target=sound"]
RUN = [*DATA, "model.name=model", "trainer.eval_every=null", "hydra.run.dir=run"]


def write_pets(sounds=PETS):
    rows = [f"{text},{sound}" for text, sound in zip(TEXTS, sounds, strict=True)]
    Path("pets.csv").write_text("\n".join(["text,sound", *rows]))


def write_encoder():
    from transformers import DistilBertConfig, DistilBertForMaskedLM

    torch.manual_seed(0)
    sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 1, "vocab_size": 120}
    config = DistilBertConfig(**sizes, initializer_range=0.2)
    DistilBertForMaskedLM(config).save_pretrained("model")
    make_tokenizer().save_pretrained("model")


def test_a_classifiers_export_names_its_classes_and_is_scored_with_no_run(cli):
    from transformers import pipeline

    write_pets()
    write_encoder()
    assert "scores would be chance" in cli("evaluate", *DATA, "model.name=model", status=2).err
    cli(*RUN, "optimizer.lr=0.02", "trainer.duration=25", "task.class_weights=balanced")
    metrics = result("run")["metrics"]
    assert metrics["val_f1"] == 1
    cli("export", "run", "--out", "out")
    assert [answer["label"] for answer in pipeline("text-classification", "out")(TEXTS)] == PETS

    def evaluate(status=0):
        return cli("evaluate", *DATA, "model.name=out", "--json", status=status)

    # A published classifier keeps its order of classes, whether the data names or numbers them.
    for sounds in (PETS, [pet.swapcase() for pet in PETS], [n % 2 for n in range(8)]):
        write_pets(sounds)
        assert json.loads(evaluate().out) == pytest.approx(metrics, rel=1e-4)
    write_pets(["yes", "no"] * 4)
    assert "has no trained classifier.bias" in evaluate(status=2).err


def test_a_sequence_to_sequence_model_trains_as_on_padded_batches(cli, monkeypatch):
    from transformers import T5Config, T5ForConditionalGeneration

    write_pets(["a" * (n + 1) for n in range(8)])
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1, "vocab_size": 120}
    model = T5ForConditionalGeneration(T5Config(**sizes, dropout_rate=0, decoder_start_token_id=0))
    model.save_pretrained("model")
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained("model")

    shapes = []
    forward = T5ForConditionalGeneration.forward

    def note_shape(self, **batch):
        if torch.is_grad_enabled():
            shapes.append(tuple(batch["input_ids"].shape))
        return forward(self, **batch)

    with monkeypatch.context() as patch:
        patch.setattr(T5ForConditionalGeneration, "forward", note_shape)
        cli(*RUN, "optimizer=sgd", "optimizer.lr=0.1", "scheduler=constant", "trainer.duration=3")
    assert shapes[-2:] == [(7, 7), (1, 154)]  # the long row pads no other

    answers = ["a" * (n + 1) for n in range(8)]
    batch = tokenizer(TEXTS, text_target=answers, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    assert column("run", "loss") == pytest.approx(losses, rel=1e-4)


def test_a_number_is_predicted_in_its_own_units(cli):
    from transformers import pipeline

    scores = np.arange(8) / 2
    write_pets(scores)
    write_encoder()
    cli(*RUN, "trainer.duration=2", "model.lora.r=2", "model.lora.target_modules=[q_lin]")
    cli("export", "run", "--out", "out")
    predicted = [answer["score"] for answer in pipeline("text-classification", "out")(TEXTS)]
    error = np.abs(predicted - scores).mean()
    assert result("run")["metrics"]["val_absolute_error"] == pytest.approx(error, rel=1e-4)


def test_a_decoders_export_classifies_in_batches_though_it_had_no_pad_token(cli):
    from transformers import GPT2Config, GPT2LMHeadModel, pipeline

    write_pets()
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "vocab_size": 120}
    GPT2LMHeadModel(GPT2Config(**sizes, initializer_range=0.2)).save_pretrained("model")
    tokenizer = make_tokenizer()
    tokenizer.pad_token = None
    tokenizer.save_pretrained("model")
    cli(*RUN, "trainer.duration=1")
    cli("export", "run", "--out", "out")

    classify = pipeline("text-classification", "out")
    one_by_one = [answer["score"] for answer in classify(TEXTS)]
    batched = [answer["score"] for answer in classify(TEXTS, batch_size=8)]
    assert batched == pytest.approx(one_by_one, rel=1e-4)
