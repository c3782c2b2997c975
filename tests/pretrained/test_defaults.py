"""A fine-tune's defaults are those of timm and transformers, and other runs' are left alone."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from harness.config.app import App
from tests.formats.stored import copy_stored_folders, old_losses
from tests.pretrained.test_language import batch
from tests.support import assert_same_run, column, last, table


def compose(*overrides):
    app = App()
    return app.job(app.compose(overrides))


def decays(folder):
    """Return the weight decay of each parameter, by name, in a run's last checkpoint."""
    by_name = {}
    for group in last(folder)["optimizer"]["param_groups"]:
        by_name.update(dict.fromkeys(group["members"], group["weight_decay"]))
    return by_name


def test_a_language_model_trains_as_with_transformers_own_parts(cli, tiny_gpt):
    import transformers

    overrides = [override for override in tiny_gpt if "duration" not in override]
    cli(*overrides, "trainer.duration=30", "optimizer.weight_decay=1", "hydra.run.dir=run")
    rates = column("run", "lr")
    assert rates[:4] == pytest.approx([0.01 / 3, 0.02 / 3, 0.01, 0.01])

    model = transformers.AutoModelForCausalLM.from_pretrained("gpt").train()
    decayed = transformers.Trainer.get_decay_parameter_names(None, model)
    groups = []
    for name, parameter in model.named_parameters():
        groups.append({"params": parameter, "weight_decay": float(name in decayed)})
    optimizer = torch.optim.AdamW(groups)
    losses = []
    for epoch in range(2):
        for indices in np.random.default_rng([0, epoch, 0]).permutation(12).reshape(3, 4):
            for group in optimizer.param_groups:
                group["lr"] = rates[len(losses)]
            optimizer.zero_grad()
            loss = model(**batch("rows.jsonl", indices)).loss
            loss.backward()
            max_norm = transformers.TrainingArguments.max_grad_norm
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            optimizer.step()
            losses.append(loss.item())
    assert column("run", "loss")[:6] == pytest.approx(losses, rel=1e-4)


def test_an_image_model_has_timms_decay_also_in_layers_that_thaw(cli, photos, published):
    from timm.optim import create_optimizer_v2

    settings = ["model=timm", "model.name=vit", *photos, "optimizer.layer_decay=0.5"]
    settings += ["hooks=thaw", "hooks.thaw.at=3"]
    cli(*settings, "hydra.run.dir=straight")
    cli(*settings, "trainer.stop_at=2", "hydra.run.dir=run")
    cli("resume", "run")
    assert_same_run("run", "straight")

    names = {parameter: name for name, parameter in published.named_parameters()}
    expected = {}
    for group in create_optimizer_v2(published, "adamw", weight_decay=0.01).param_groups:
        expected.update({names[parameter]: group["weight_decay"] for parameter in group["params"]})
    assert decays("run") == expected
    assert not any("no_decay" in name for name in table("run/steps.csv")[0])


def test_what_the_user_says_of_decay_holds(cli, train):
    assert set(decays(train("plain")).values()) == {0.01}
    head = "+optimizer.groups={head:{match:head.*,weight_decay:0.5}}"
    run = train("run", "model=transformer", "optimizer.decay_norms_and_biases=false", head)
    by_name = decays(run)
    assert (by_name["head.weight"], by_name["head.bias"]) == (0.5, 0.5)
    assert (by_name["embed.weight"], by_name["embed.bias"]) == (0.01, 0)

    cli("branch", run, "optimizer.weight_decay=0.2", "trainer.duration=21", "hydra.run.dir=child")
    assert (decays("child")["embed.weight"], decays("child")["embed.bias"]) == (0.2, 0)


@pytest.mark.parametrize(
    ("overrides", "grad_clip", "warmup", "rate"),
    [
        (["model=mlp"], None, 0, 0.003),
        (["model=torchvision"], None, 0, 0.003),
        (["model=torchvision", "model.pretrained=true"], 1, "10%", 0.003),
        (["model=timm", "scheduler=linear"], 1, "10%", 0.003),
        (["model=timm", "scheduler=constant", "trainer.grad_clip=null"], None, 0, 0.003),
        (["model=huggingface", "data=tokens"], 1, "10%", 0.0002),
        (["data=jsonl", "scheduler.warmup_steps=0"], 1, 0, 0.0002),
    ],
)
def test_the_defaults_follow_the_model(overrides, grad_clip, warmup, rate):
    job = compose(*overrides)
    assert job.config["trainer"]["grad_clip"] == grad_clip
    assert job.config["scheduler"]["warmup_steps"] == warmup
    assert job.config["optimizer"]["lr"] == rate
    assert job.launch.chosen == []


def test_a_schedule_of_another_field_gets_no_warmup():
    config = compose("model=timm", "+scheduler@scheduler.fields.weight_decay=linear").config
    assert config["scheduler"]["fields"]["weight_decay"]["warmup_steps"] == 0


def test_the_same_command_finishes_an_older_fine_tune_on_its_own_defaults(cli):
    copy_stored_folders(version=2)
    command = json.loads(Path("lora/launch.json").read_text())["command"]
    command.remove("trainer.stop_at=6")
    assert "resuming at step 6" in cli(*command, "hydra.run.dir=lora").out
    assert column("lora", "loss") == old_losses("lora")
    assert len(last("lora")["optimizer"]["param_groups"]) == 1
