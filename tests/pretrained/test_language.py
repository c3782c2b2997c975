"""Fine-tuning a Hugging Face model, in full and under LoRA, compared with its own libraries."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import harness
from tests.support import assert_same_run, checkpoints, column, result

LORA = ["model.lora.r=2", "model.lora.dropout=0.1"]

# ByT5's tokenizer gives each byte its value plus 3.
BYTE_OFFSET = 3
END_TOKEN = 1
IGNORED_LABEL = -100


def tokenize(text):
    return [byte + BYTE_OFFSET for byte in text.encode()]


def pad_or_truncate(values, length, padding):
    return (values + [padding] * length)[:length]


def batch(file, indices=None, length=24):
    """Return the rows of a JSONL file, or those at `indices`, as transformers takes them."""
    rows = [json.loads(line) for line in Path(file).read_text().splitlines()]
    if indices is not None:
        rows = [rows[index] for index in indices]
    columns = {"input_ids": [], "attention_mask": [], "labels": []}
    for row in rows:
        prompt = tokenize(row["prompt"])
        completion = [*tokenize(row["completion"]), END_TOKEN]
        tokens = prompt + completion
        labels = [IGNORED_LABEL] * len(prompt) + completion
        columns["input_ids"].append(pad_or_truncate(tokens, length, 0))
        columns["attention_mask"].append(pad_or_truncate([1] * len(tokens), length, 0))
        columns["labels"].append(pad_or_truncate(labels, length, IGNORED_LABEL))
    return {name: torch.tensor(values) for name, values in columns.items()}


def val_loss(model, length=24):
    return model(**batch("val.jsonl", length=length)).loss.item()


def logged_val_loss(folder):
    return pytest.approx(result(folder)["metrics"]["val_loss"], rel=1e-5)


def train_in_plain_loop(model, length):
    """Return the losses of two epochs of SGD. Only the order of the rows is the harness's."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    losses = []
    for epoch in range(2):
        order = np.random.default_rng([0, epoch, 0]).permutation(12)
        for indices in order.reshape(3, 4):
            optimizer.zero_grad()
            loss = model(**batch("rows.jsonl", indices, length)).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    "more",
    [
        [],
        ["trainer.micro_batch_size=1"],
        ["task=own_loss"],
        ["model.activation_checkpointing=true"],
    ],
)
@pytest.mark.filterwarnings("error:.*is deprecated:FutureWarning:transformers")
def test_a_full_fine_tune_is_a_plain_loops(cli, tiny_gpt, more):
    from transformers import AutoModelForCausalLM

    output = cli(
        *tiny_gpt,
        *more,
        "data.max_length=14",
        "scheduler=constant",
        "optimizer=sgd",
        "hydra.run.dir=run",
    )
    assert "rows.jsonl: 12 rows, 3 of them truncated to 14 tokens" in output.out
    assert not output.err
    model = AutoModelForCausalLM.from_pretrained("gpt").train()
    assert f"{model.num_parameters():,} parameters" in output.out
    assert column("run", "loss") == pytest.approx(train_in_plain_loop(model, 14), rel=1e-5)

    shutil.rmtree("gpt")
    cli("export", "run", "--out", "out")
    exported = AutoModelForCausalLM.from_pretrained("out")
    assert exported.config.use_cache
    assert Path("out/tokenizer_config.json").exists()
    assert val_loss(exported, length=14) == logged_val_loss("run")


@pytest.mark.parametrize("more", [[], ["hooks=average"]])
def test_lora_stores_the_frozen_weights_once_and_needs_only_its_folder(cli, tiny_gpt, more):
    from peft import AutoPeftModelForCausalLM

    cli(*tiny_gpt, *LORA, *more, "hydra.run.dir=straight")
    cli(*tiny_gpt, *LORA, *more, "trainer.stop_at=4", "hydra.run.dir=run")
    Path("gpt").rename("away")
    cli("branch", "run", "trainer.keep_checkpoints=3", "hydra.run.dir=child")
    cli("resume", "run")
    assert_same_run("run", "straight")

    frozen = Path("run/base/frozen.safetensors").stat()
    assert frozen.st_nlink == 3  # the three runs share one file
    assert checkpoints("run")[-1].stat().st_size < frozen.st_size / 3

    shutil.rmtree("run")
    assert val_loss(harness.load_model("child")) == logged_val_loss("straight")
    cli("export", "child", "--out", "out")
    Path("away").rename("gpt")  # peft needs the base model
    assert val_loss(AutoPeftModelForCausalLM.from_pretrained("out")) == logged_val_loss("straight")


def test_lost_frozen_weights_are_loaded_again_and_others_are_refused(cli, tiny_gpt):
    cli(*tiny_gpt, *LORA, "hydra.run.dir=straight")
    cli(*tiny_gpt, *LORA, "trainer.stop_at=4", "hydra.run.dir=runs/run")
    frozen = Path("runs/run/base/frozen.safetensors")
    frozen.write_bytes(frozen.read_bytes()[:-4] + b"1234")
    assert "frozen.safetensors: should hold" in cli("resume", "runs/run", status=2).err
    frozen.unlink()
    cli("resume", "runs/run")
    assert_same_run("runs/run", "straight")


def test_a_base_weight_that_is_thawed_is_saved_and_exported(cli, tiny_gpt):
    from transformers import AutoModelForCausalLM

    settings = [*tiny_gpt, *LORA, "hooks=thaw", "hooks.thaw.match=*h.1.mlp*", "hooks.thaw.at=2"]
    cli(*settings, "hydra.run.dir=straight")
    cli(*settings, "trainer.stop_at=4", "hydra.run.dir=run")
    cli("resume", "run")
    assert_same_run("run", "straight")
    assert "merged" in cli("export", "run", "--out", "out").err
    assert val_loss(AutoModelForCausalLM.from_pretrained("out")) == logged_val_loss("run")


def test_lora_jobs_share_their_updates(cli, tiny_gpt):
    settings = [*tiny_gpt, *LORA, "scheduler=multistep"]
    cli("-m", *settings, "scheduler.milestones=[4],[5]", "hydra.sweep.dir=sweep")
    cli(*settings, "scheduler.milestones=[5]", "hydra.run.dir=alone")
    (job,) = Path("sweep").glob("milestones-5*")
    assert_same_run(job, "alone")
    assert result(job)["computed_steps"] == 2


def test_rows_are_read_as_people_save_them_and_tokenised_once(cli, tiny_gpt, monkeypatch):
    cli(*tiny_gpt, "hydra.run.dir=clean")
    lines = Path("rows.jsonl").read_text().replace('"prompt"', '"id": 3, "Prompt"').splitlines()
    Path("rows.jsonl").write_bytes(("\r\n\r\n".join(lines)).encode("utf-8-sig"))
    cli(*tiny_gpt, "hydra.run.dir=saved")
    assert_same_run("saved", "clean")
    monkeypatch.setattr("harness.data.rows.reader.read_file", None)
    cli(*tiny_gpt, "hydra.run.dir=cached")


def test_what_would_train_on_nonsense_is_refused(cli, tiny_gpt):
    import transformers

    Path("book.txt").write_text("to be " * 99)
    output = cli(
        "data=text",
        "data.path=book.txt",
        "data.context=8",
        "model=huggingface",
        "model.name=gpt",
        status=2,
    )
    assert "gives bytes" in output.err
    assert "the model takes 24" in cli(*tiny_gpt, "data.max_length=25", status=2).err
    assert "no effect without" in cli(*tiny_gpt, "model.lora.alpha=4", status=2).err
    transformers.BertConfig().save_pretrained("gpt")
    assert "sees the tokens" in cli(*tiny_gpt, status=2).err


def test_a_sweep_is_not_widened_on_a_model_that_was_written_again(cli, tiny_gpt):
    from safetensors.torch import load_file, save_file

    grid = ["-m", *tiny_gpt, "trainer.stop_at=1", "hydra.sweep.dir=sweep"]
    cli(*grid, "seed=0")
    file = Path("gpt/model.safetensors")
    original = file.read_bytes()
    doubled = {name: 2 * weight for name, weight in load_file(file).items()}
    save_file(doubled, file, {"format": "pt"})
    assert "model.name: the weights in gpt have changed" in cli(*grid, "seed=0,1", status=2).err
    file.write_bytes(original)
    cli(*grid, "seed=0,1")


def test_a_damaged_token_cache_changes_no_loss(cli, tiny_gpt):
    cli(*tiny_gpt, "hydra.run.dir=first")
    for entry in Path("cache").rglob("*.joblib"):
        entry.write_bytes(entry.read_bytes()[:400].ljust(entry.stat().st_size, b"\0"))
    assert "is damaged, and is made anew" in cli(*tiny_gpt, "hydra.run.dir=second").err
    assert column("second", "loss") == column("first", "loss")


def test_a_validation_file_that_is_the_training_file_gets_a_warning(cli, tiny_gpt):
    Path("val.jsonl").write_bytes(Path("rows.jsonl").read_bytes())
    assert "12 of the 12 rows of the validation set are also training rows" in cli(*tiny_gpt).err
