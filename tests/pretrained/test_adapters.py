"""Adapters go in and out, and a model is fitted to its tokenizer."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import harness
from harness.tasks import NextToken
from tests.pretrained.chats import make_tokenizer, write_jsonl, write_model
from tests.support import amended, assert_same_run, column, result

DATA = ["data=jsonl", "data.path=rows.jsonl"]
RUN = [*DATA, "optimizer.lr=0.03", "trainer.duration=3", "trainer.eval_every=null"]


@pytest.fixture(autouse=True)
def _rows():
    write_jsonl("rows.jsonl", [{"prompt": f"{n}:", "completion": " cat<new>"} for n in range(10)])


def val_loss(cli, *arguments):
    return json.loads(cli("evaluate", *arguments, "--json").out)["val_loss"]


@pytest.mark.parametrize(
    "start", [["model.name=adapter"], ["model.name=model", "init_from=adapter"]]
)
def test_an_exported_adapter_goes_on_training(cli, start):
    write_model()
    cli(*RUN, "model.name=model", "model.lora.r=2", "hydra.run.dir=first")
    cli("export", "first", "--out", "adapter")
    trained = result("first")["metrics"]["val_loss"]
    assert val_loss(cli, *DATA, *start) == pytest.approx(trained, rel=1e-6)
    assert "model.lora.r: is 2 in the" in cli(*RUN, *start, "model.lora.r=4", status=2).err

    cli("-m", *RUN, *start, "hydra.sweep.dir=sweep")
    (job,) = Path("sweep").glob("*/steps.csv")
    cli(*RUN, *start, "trainer.stop_at=1", "hydra.run.dir=second")
    shutil.rmtree("adapter")
    cli("resume", "second")
    assert_same_run("second", job.parent)
    continued = result("second")["metrics"]["val_loss"]
    assert continued < trained

    cli("export", "second", "--out", "again")
    cli("export", "second", "--merge", "--out", "merged")
    assert Path("again/adapter_config.json").exists()
    assert not Path("merged/adapter_config.json").exists()
    for name in ("again", "merged"):
        assert val_loss(cli, *DATA, f"model.name={name}") == pytest.approx(continued, rel=1e-4)


@pytest.mark.parametrize(("rank", "is_tied"), [("null", True), (2, True), (2, False)])
def test_added_tokens_get_embeddings_and_another_end_token_stops_the_export(cli, rank, is_tied):
    from transformers import AutoModelForCausalLM

    write_model(tie_word_embeddings=is_tied)
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<new>"})
    tokenizer.save_pretrained("tokenizer")
    settings = ["model.name=model", "data.tokenizer=tokenizer", f"model.lora.r={rank}"]
    cli(*amended(RUN, *settings, "trainer.duration=30", "hydra.run.dir=run"))
    cli("export", "run", "--out", "out")
    prompt = tokenizer("3: cat", return_tensors="pt").input_ids
    generated = AutoModelForCausalLM.from_pretrained("out").generate(prompt, max_new_tokens=9)
    assert generated[0].tolist() == [*prompt[0].tolist(), len(tokenizer) - 1]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("granite", {}), ("mixtral", {"num_local_experts": 2}), ("gemma3_text", {})],
)
def test_lora_needs_no_list_of_layers(cli, kind, settings):
    write_model(kind=kind, head_dim=8, **settings)
    cli(*RUN, "model.name=model", "model.lora.r=2", "hydra.run.dir=run")
    weights = harness.load_model("run").state_dict()
    assert any(torch.any(weight) for name, weight in weights.items() if "lora_B" in name)


def test_merging_needs_an_adapter(cli, train):
    assert "--merge: has no" in cli("export", train("run"), "--merge", "--out=o", status=2).err


def test_running_out_of_memory_prints_the_command_that_goes_on(cli, monkeypatch):
    write_model()
    settings = amended(RUN, "model.name=model", "trainer.duration=5", "trainer.checkpoint_every=2")
    cli(*settings, "hydra.run.dir=straight")
    loss = NextToken.loss

    def loss_with_little_memory(task, model, batch):
        if task.engine_step >= 4 and len(batch["labels"]) > 4:
            torch.empty(2**60, dtype=torch.uint8)
        return loss(task, model, batch)

    monkeypatch.setattr(NextToken, "loss", loss_with_little_memory)
    error = cli(*settings, "hydra.run.dir=run", status=1).err
    assert "out of memory at step 4" in error
    command = shlex.split(error.splitlines()[-1])[3:]
    assert command == ["resume", "run", "trainer.micro_batch_size=4"]
    shutil.copytree("run", "copy")
    cli(*command)
    monkeypatch.setattr(NextToken, "loss", loss)
    cli("resume", "copy", "model.activation_checkpointing=true")
    for folder in ("run", "copy"):
        assert column(folder, "loss") == pytest.approx(column("straight", "loss"), rel=1e-4)
