"""An export, opened as the docs say, gives the run's outputs, or is not written."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import harness
from tests.pretrained.test_language import LORA, logged_val_loss, val_loss

TOKENS = torch.arange(3, 23)[None]


def opened(folder):
    """Open a language model's export by what the folder holds."""
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoModelForCausalLM

    if is_adapter(folder):
        return AutoPeftModelForCausalLM.from_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder)


def is_adapter(folder):
    return Path(folder, "adapter_config.json").exists()


def set_attribute(module, name, value):
    target = "tests.pretrained.user_code.SetAttribute"
    return f"+hooks.set={{_target_:{target},module:{module},name:{name},value:{value}}}"


def assert_gives_the_runs_outputs(folder, run):
    expected = harness.load_model(run)(TOKENS).logits
    torch.testing.assert_close(opened(folder)(TOKENS).logits, expected, rtol=0, atol=1e-5)
    assert val_loss(opened(folder)) == logged_val_loss(run)


ROPE = "+model.rope_parameters={rope_type:linear,factor:4.0,rope_theta:10000.0}"
PISSA = "+model.lora.init_lora_weights=pissa_niter_4"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("has_published_model", [True, False])
@pytest.mark.parametrize(
    ("settings", "stays_an_adapter"),
    [
        ([], True),
        (["+model.attention_dropout=0.1"], True),
        ([ROPE], False),
        ([PISSA], False),
        # The output layer is tied to the embeddings, which the merge must leave as they are.
        ([ROPE, "model.lora.target_modules=[lm_head,q_proj]"], False),
    ],
)
def test_an_adapter_is_merged_if_it_cannot_give_the_runs_outputs(
    cli, tiny_llama, settings, stays_an_adapter, has_published_model
):
    cli(*tiny_llama, *LORA, *settings, "hydra.run.dir=run")
    if not has_published_model:
        Path("llama").rename("away")
    said = cli("export", "run", "--out", "out")
    if not has_published_model:
        Path("away").rename("llama")
    assert is_adapter("out") == stays_an_adapter
    assert ("merged" in said.err) != stays_an_adapter
    assert_gives_the_runs_outputs("out", "run")


def test_base_weights_that_an_earlier_run_trained_are_exported(cli, tiny_gpt):
    thaw = ["hooks=thaw", "hooks.thaw.match=*h.1.mlp*", "hooks.thaw.at=1"]
    cli(*tiny_gpt, *LORA, *thaw, "hydra.run.dir=first")
    cli(*tiny_gpt, *LORA, "init_from=first", "hydra.run.dir=run")
    cli("export", "run", "--out", "out")
    assert_gives_the_runs_outputs("out", "run")
    shutil.rmtree("gpt")
    cli("export", "run", "--out", "offline")
    assert_gives_the_runs_outputs("offline", "run")


def test_a_published_model_that_has_changed_is_not_named_as_the_base(cli, tiny_gpt):
    from transformers import AutoModelForCausalLM

    cli(*tiny_gpt, *LORA, "hydra.run.dir=run")
    published = AutoModelForCausalLM.from_pretrained("gpt")
    published.transformer.wpe.weight.data[-1] += 1  # beyond the made-up input
    published.save_pretrained("new")
    Path("new/model.safetensors").replace("gpt/model.safetensors")
    assert "wpe.weight" in cli("export", "run", "--out", "out").err
    assert_gives_the_runs_outputs("out", "run")


@pytest.mark.parametrize("classes", [["bad", "good"], ["red", "green", "blue"]])
def test_a_classifier_keeps_its_new_head_and_its_classes(cli, tiny_classifier, classes):
    from transformers import AutoModelForSequenceClassification

    output = cli(*tiny_classifier(classes), *LORA, "hydra.run.dir=run")
    assert "untrained: score.weight" in output.out
    cli("export", "run", "--out", "out")
    exported = AutoModelForSequenceClassification.from_pretrained("out")
    assert exported.config.id2label == dict(enumerate(classes))
    input_ids = torch.arange(3, 7) + torch.arange(8)[:, None]
    labels = torch.arange(8) % len(classes)
    assert exported(input_ids, labels=labels).loss.item() == logged_val_loss("run")


def test_a_language_model_that_would_open_as_another_is_not_written(cli, tiny_llama):
    change = set_attribute(module="model.norm", name="variance_epsilon", value=0.5)
    cli(*tiny_llama, change, "hydra.run.dir=run")
    assert "its outputs differ" in cli("export", "run", "--out", "new/out", status=2).err
    assert not list(Path("new").iterdir())


def test_a_timm_model_that_would_open_as_another_is_not_written(cli, photos, published):
    change = set_attribute(module="norm", name="eps", value=0.5)
    cli("model=timm", "model.name=vit", *photos, change, "hydra.run.dir=run")
    Path("out").mkdir()
    assert "its outputs differ" in cli("export", "run", "--out", "out", status=2).err
    assert not list(Path("out").iterdir())


def test_an_export_fills_the_working_directory_or_a_link(cli, train, monkeypatch):
    run = train("run")
    files = ["model.safetensors", "preprocessing.json"]
    Path("target").mkdir()
    Path("link").symlink_to("target")
    Path("dangling").symlink_to("not_yet")
    for link, target in {"link": "target", "dangling": "not_yet"}.items():
        cli("export", run, "--out", link)
        assert Path(link).is_symlink()
        assert sorted(path.name for path in Path(target).iterdir()) == files

    Path("here/.export.partial").mkdir(parents=True)  # as a killed export leaves it
    monkeypatch.chdir("here")
    cli("export", run, "--out", ".")
    assert sorted(path.name for path in Path().iterdir()) == files
    assert json.loads(Path("preprocessing.json").read_text())["step"] == 20


def test_an_export_given_as_a_run_is_refused_with_an_override_that_works(cli, train):
    cli("export", train("run"), "--out", "exported")
    override = "init_from=exported/model.safetensors"
    assert override in cli("evaluate", "exported", status=2).err
    train("refused", "init_from=exported", status=2)
    assert override in train.said.err
    train("accepted", override)
