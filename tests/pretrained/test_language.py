import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import harness
from tests.support import assert_same_run, checkpoints, column, result

LORA = ["model.lora.r=2", "model.lora.dropout=0.1"]


def batch(file, rows=None, longest=24):
    """As transformers takes it. This tokenizer gives each byte its value plus 3, and 1 ends."""
    found = [json.loads(line) for line in Path(file).read_text().splitlines()]
    pairs = [
        [[b + 3 for b in found[i][k].encode()] for k in ("prompt", "completion")]
        for i in (range(len(found)) if rows is None else rows)
    ]

    def padded(make, pad):
        return torch.tensor([(make(p, [*c, 1]) + [pad] * 24)[:longest] for p, c in pairs])

    return {
        "input_ids": padded(lambda p, c: p + c, 0),
        "attention_mask": padded(lambda p, c: [1] * len(p + c), 0),
        "labels": padded(lambda p, c: [-100] * len(p) + c, -100),
    }


@pytest.mark.parametrize(
    "more",
    [
        [],
        ["trainer.micro_batch_size=1"],
        ["task=own_loss"],
        ["model.activation_checkpointing=true"],
    ],
)
def test_a_full_fine_tune_is_a_plain_loops(cli, tiny_gpt, more):
    from transformers import AutoModelForCausalLM

    said = cli(
        *tiny_gpt,
        *more,
        "data.max_length=14",
        "scheduler=constant",
        "optimizer=sgd",
        "hydra.run.dir=run",
    )
    assert "rows.jsonl: 12 rows, 3 of them truncated to 14 tokens" in said.out and not said.err
    model, losses = AutoModelForCausalLM.from_pretrained("gpt").train(), []
    assert f"{model.num_parameters():,} parameters" in said.out
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9)
    for rows in np.concatenate(
        [np.random.default_rng([0, e, 0]).permutation(12) for e in (0, 1)]
    ).reshape(6, 4):
        optimizer.zero_grad()
        losses.append(model(**batch("rows.jsonl", rows, 14)).loss)
        losses[-1].backward()
        optimizer.step()
    assert column("run", "loss") == pytest.approx([loss.item() for loss in losses], rel=1e-5)
    shutil.rmtree("gpt")
    cli("export", "run", "--out", "out")
    exported = AutoModelForCausalLM.from_pretrained("out")
    assert exported.config.use_cache and Path("out/tokenizer_config.json").exists()
    assert exported(**batch("val.jsonl", longest=14)).loss.item() == pytest.approx(
        result("run")["metrics"]["val_loss"], rel=1e-5
    )


@pytest.mark.parametrize("more", [[], ["hooks=average"]])
def test_lora_stores_the_frozen_weights_once_and_needs_only_its_folder(cli, tiny_gpt, more):
    from peft import AutoPeftModelForCausalLM

    cli(*tiny_gpt, *LORA, *more, "hydra.run.dir=straight")
    cli(*tiny_gpt, *LORA, *more, "trainer.stop_at=4", "hydra.run.dir=run")
    Path("gpt").rename("away")
    cli("branch", "run", "trainer.keep_checkpoints=3", "hydra.run.dir=child")
    cli("resume", "run")
    assert_same_run("run", "straight")
    frozen = Path("run/base/frozen.safetensors")
    assert (
        frozen.stat().st_nlink == 3
        and checkpoints("run")[-1].stat().st_size < frozen.stat().st_size / 3
    )
    shutil.rmtree("run")
    logged = pytest.approx(result("straight")["metrics"]["val_loss"], rel=1e-5)
    assert harness.load_model("child")(**batch("val.jsonl")).loss.item() == logged
    cli("export", "child", "--out", "out")
    Path("away").rename("gpt")
    assert (
        AutoPeftModelForCausalLM.from_pretrained("out")(**batch("val.jsonl")).loss.item() == logged
    )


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
    loss = AutoModelForCausalLM.from_pretrained("out")(**batch("val.jsonl")).loss.item()
    assert loss == pytest.approx(result("run")["metrics"]["val_loss"], rel=1e-5)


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
    monkeypatch.setattr("harness.data.jsonl._pair", None)
    cli(*tiny_gpt, "hydra.run.dir=cached")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b'{"text": "a"', "is not a whole JSON object"),
        (b'{"prompt": "a"}', 'needs either "text", or "prompt" and "completion", and has prompt'),
        (b'{"prompt": "a", "completion": 4}', 'its "completion" must be a string'),
        (b'["a"]', "is not an object"),
        (b'{"text": "caf\xe9"}', "is not UTF-8"),
    ],
)
def test_a_bad_row_is_named(cli, tiny_gpt, row, cause):
    Path("val.jsonl").write_bytes(b'{"text": "fine"}\n\n' + row)
    assert f"data.val_path: {Path.cwd()}/val.jsonl, line 3: {cause}" in cli(*tiny_gpt, status=2).err


def test_what_would_train_on_nonsense_is_refused(cli, tiny_gpt):
    import transformers

    Path("book.txt").write_text("to be " * 99)
    said = cli(
        "data=text",
        "data.path=book.txt",
        "data.context=8",
        "model=huggingface",
        "model.name=gpt",
        status=2,
    )
    assert "gives bytes" in said.err
    assert "the model takes 24" in cli(*tiny_gpt, "data.max_length=25", status=2).err
    assert "no effect without" in cli(*tiny_gpt, "model.lora.alpha=4", status=2).err
    transformers.BertConfig().save_pretrained("gpt")
    assert "sees the tokens" in cli(*tiny_gpt, status=2).err


def test_a_new_head_is_trained_and_exported_with_the_adapter(cli, tiny_gpt):
    from peft import AutoPeftModelForSequenceClassification

    Path("pairs.py").write_text(
        "import torch\ndef rows():\n"
        "    return [{'input_ids': torch.arange(3, 7) + i, 'labels': i % 2} for i in range(8)]"
    )
    data = [
        "data=dataset",
        "data.train={_target_:pairs.rows}",
        "data.val={_target_:pairs.rows}",
        "data.num_classes=2",
    ]
    model = [
        "model=huggingface",
        "model.name=gpt",
        "model.head=classification",
        "+model.pad_token_id=0",
        *LORA,
    ]
    assert (
        "untrained: score.weight"
        in cli(*data, *model, "trainer.duration=3", "hydra.run.dir=run").out
    )
    cli("export", "run", "--out", "out")
    exported = AutoPeftModelForSequenceClassification.from_pretrained("out", pad_token_id=0)
    loss = exported(torch.arange(3, 7) + torch.arange(8)[:, None], labels=torch.arange(8) % 2).loss
    assert loss.item() == pytest.approx(result("run")["metrics"]["val_loss"], rel=1e-5)
