"""A pretrained model's settings take effect: its type, the hub's arguments and its own loss."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import harness
from tests.pretrained.conftest import TINY_DECODER
from tests.pretrained.test_language import LORA, batch, logged_val_loss, val_loss
from tests.support import assert_same_run, column, last, result

# Half precision


@pytest.mark.parametrize(
    "settings",
    [
        ["model.dtype=float16"],
        ["model.dtype=bfloat16", "trainer.precision=bf16"],
        ["model.dtype=bfloat16", *LORA, "hooks=thaw", "hooks.thaw.match=*h.1.mlp*"],
    ],
)
def test_half_precision_weights_are_not_trained(cli, tiny_gpt, settings):
    said = cli(*tiny_gpt, *settings, status=2).err
    assert "model.dtype: " in said
    assert "model.dtype=float32 trainer.precision=bf16" in said


def test_an_adapter_and_a_new_head_train_in_float32_on_half_weights(cli, tiny_classifier):
    from transformers import AutoModelForSequenceClassification

    cli(*tiny_classifier(["a", "b", "c"]), *LORA, "model.dtype=bfloat16", "hydra.run.dir=run")
    model = harness.load_model("run")
    types = {(p.requires_grad, p.dtype) for p in model.parameters()}
    assert types == {(True, torch.float32), (False, torch.bfloat16)}
    moments = last("run")["optimizer"]["state"].values()
    assert {state["exp_avg"].dtype for state in moments} == {torch.float32}

    cli("export", "run", "--out", "out")
    tokens = torch.arange(3, 7)[None]
    exported = AutoModelForSequenceClassification.from_pretrained("out")
    expected = model(tokens).logits.float()
    torch.testing.assert_close(exported(tokens).logits, expected, rtol=0.05, atol=0.005)


# The hub's arguments


def publish(cache, folder, revision, commit):
    """Put a model's folder in a cache of the hub, as a revision of `someone/gpt`."""
    repository = Path(cache, "models--someone--gpt")
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / revision).write_text(commit)


def write_second_version(folder):
    """Write a model with other weights than `gpt/`, and a tokenizer with another end token."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("gpt")
    model.transformer.wpe.weight.data.normal_()
    model.generation_config.eos_token_id = model.config.eos_token_id = 2
    model.save_pretrained(folder)
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.eos_token = tokenizer.unk_token
    tokenizer.save_pretrained(folder)


def named(overrides, name):
    return [override.replace("model.name=gpt", f"model.name={name}") for override in overrides]


def test_a_revision_is_that_of_the_weights_the_tokenizer_and_the_adapters_base(cli, tiny_gpt):
    from peft import AutoPeftModelForCausalLM

    write_second_version("second")
    publish("hub", "gpt", "main", "a" * 40)
    publish("hub", "second", "v2", "b" * 40)
    cli(*named(tiny_gpt, "second"), *LORA, "hydra.run.dir=expected")
    from_hub = [*named(tiny_gpt, "someone/gpt"), "+model.cache_dir=hub", "+model.revision=v2"]
    cli(*from_hub, *LORA, "+model.token=made_up", "hydra.run.dir=run")
    assert column("run", "loss") == column("expected", "loss")

    cli("export", "run", "--out", "out")
    exported = AutoPeftModelForCausalLM.from_pretrained("out", cache_dir="hub")
    assert val_loss(exported) == pytest.approx(val_loss(harness.load_model("expected")))

    # An adapter that brings no tokenizer has that of its base's revision.
    Path("bare").mkdir()
    for file in Path("out").glob("adapter_*"):
        shutil.copy(file, "bare")
    for adapter in ("out", "bare"):
        cli(*named(tiny_gpt, adapter), "+model.cache_dir=hub", f"hydra.run.dir=from_{adapter}")
    assert column("from_bare", "loss") == column("from_out", "loss")


def test_a_subfolder_is_that_of_the_weights_and_the_tokenizer(cli, tiny_gpt):
    write_second_version("gpt/2024")
    cli(*named(tiny_gpt, "gpt/2024"), "hydra.run.dir=expected")
    cli(*tiny_gpt, "+model.subfolder=2024", "trainer.stop_at=3", "hydra.run.dir=run")
    cli("resume", "run")
    assert_same_run("run", "expected")


OWN_CONFIG = """
from transformers import GPT2Config

class HalvedConfig(GPT2Config):
    model_type = "halved"
"""
OWN_MODEL = """
from transformers import GPT2LMHeadModel
from .own_config import HalvedConfig

class Halved(GPT2LMHeadModel):
    config_class = HalvedConfig

    def __init__(self, config):
        super().__init__(config)
        self.lm_head.register_forward_hook(lambda layer, inputs, logits: logits / 2)
"""


def test_a_models_own_code_runs_only_if_it_is_trusted(cli, tiny_gpt, monkeypatch):
    from transformers import AutoModelForCausalLM

    modules = Path("modules").absolute()
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(modules))
    monkeypatch.syspath_prepend(modules)
    Path("gpt/own_config.py").write_text(OWN_CONFIG)
    Path("gpt/own_model.py").write_text(OWN_MODEL)
    config = json.loads(Path("gpt/config.json").read_text())
    config["model_type"] = "halved"
    config["auto_map"] = {
        "AutoConfig": "own_config.HalvedConfig",
        "AutoModelForCausalLM": "own_model.Halved",
    }
    Path("gpt/config.json").write_text(json.dumps(config))
    assert "+model.trust_remote_code=true" in cli(*tiny_gpt, status=2).err

    cli(*tiny_gpt, "+model.trust_remote_code=true", "trainer.stop_at=3", "hydra.run.dir=run")
    shutil.rmtree("gpt")
    cli("resume", "run")
    cli("export", "run", "--out", "out")
    exported = AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)
    assert type(exported).__name__ == "Halved"
    assert val_loss(exported) == logged_val_loss("run")


# Auxiliary losses

ROUTER_LOSS = ["+model.output_router_logits=true", "+model.router_aux_loss_coef=0.5"]


@pytest.fixture
def tiny_mixtral(tiny_gpt):
    """As `tiny_gpt`, with the model in `mixtral/`, one batch of all rows, and plain SGD."""
    import transformers

    config = transformers.MixtralConfig(**TINY_DECODER, num_local_experts=4)
    transformers.MixtralForCausalLM(config).save_pretrained("mixtral")
    transformers.ByT5Tokenizer().save_pretrained("mixtral")
    return [
        "data=jsonl",
        "data.path=rows.jsonl",
        "data.val_path=val.jsonl",
        "data.tokenizer=gpt",
        "data.batch_size=12",
        "model.name=mixtral",
        "optimizer=sgd",
        "scheduler=constant",
        "trainer.grad_clip=null",
        "trainer.duration=2",
    ]


def mixtral():
    from transformers import AutoModelForCausalLM

    settings = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    return AutoModelForCausalLM.from_pretrained("mixtral", **settings)


@pytest.mark.parametrize("more", [[], ["task._target_=tests.pretrained.user_code.Passing"]])
def test_a_routers_loss_is_trained_on_and_is_no_part_of_the_perplexity(cli, tiny_mixtral, more):
    cli(*tiny_mixtral, *ROUTER_LOSS, *more, "hydra.run.dir=run")
    model = mixtral()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    losses = []
    for _ in range(2):
        optimizer.zero_grad()
        loss = model(**batch("rows.jsonl")).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert column("run", "loss") == pytest.approx(losses, rel=1e-5)

    output = model(**batch("val.jsonl"))
    assert output.loss.item() == logged_val_loss("run")
    perplexity = (output.loss - 0.5 * output.aux_loss).exp().item()
    assert result("run")["metrics"]["val_perplexity"] == pytest.approx(perplexity, rel=1e-4)


def test_each_micro_batch_has_its_own_router_loss(cli, tiny_mixtral):
    cli(
        *tiny_mixtral,
        *ROUTER_LOSS,
        *LORA[:1],
        "model.lora.target_modules=[q_proj]",
        "trainer.micro_batch_size=1",
        "hydra.run.dir=run",
    )
    model = mixtral()
    rows = [batch("rows.jsonl", [index]) for index in range(12)]
    losses = [model(**row).loss.item() for row in rows]
    targets = [int((row["labels"] >= 0).sum()) for row in rows]
    assert column("run", "loss")[0] == pytest.approx(np.average(losses, weights=targets), rel=1e-5)


def test_a_routers_loss_is_added_on_token_shards(cli, tiny_mixtral):
    tokens = torch.arange(9)
    np.save("tokens.npy", tokens.numpy())
    shutil.copy("tokens.npy", "val.npy")
    data = ["data=tokens", "data.path=tokens.npy", "data.val_path=val.npy", "data.context=8"]
    model = ["model=huggingface", "model.name=mixtral", *ROUTER_LOSS]
    cli(*data, *model, "trainer.duration=1", "hydra.run.dir=run")
    output = mixtral()(tokens[None, :-1])
    expected = torch.nn.functional.cross_entropy(output.logits[0], tokens[1:]) + output.aux_loss / 2
    assert column("run", "loss") == pytest.approx([expected.item()], rel=1e-5)


def test_a_run_that_began_without_its_auxiliary_loss_is_told_so(cli, tiny_mixtral, monkeypatch):
    with monkeypatch.context() as older_release:
        older_release.setattr("harness.checks.probes.has_auxiliary_loss", lambda *_: False)
        older_release.setattr("harness.engine.findings.Findings.stored", lambda _: {})
        cli(*tiny_mixtral, *ROUTER_LOSS, "optimizer.lr=0", "trainer.stop_at=1", "hydra.run.dir=run")
    assert "auxiliary loss was left out" in cli("resume", "run").err
    output = mixtral()(**batch("rows.jsonl"))
    expected = [(output.loss - 0.5 * output.aux_loss).item(), output.loss.item()]
    assert column("run", "loss") == pytest.approx(expected, rel=1e-5)
