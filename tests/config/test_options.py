"""The shipped options work, and a user's option files are read as people save them."""

from pathlib import Path

import pytest
import torch

from harness.config.app import App
from harness.models import GPT, BottleneckNet, ResNet
from tests.support import ROOT, column, last, result

EXPERIMENT = (
    "# @package _global_\ndefaults:\n  - override /scheduler: linear\n"
    "optimizer:\n  lr: 1e-2\ntrainer:\n  duration: 2\n"
)


def options(group):
    return sorted({path.stem for path in (ROOT / "conf" / group).glob("*.yaml")} - {"custom"})


def test_every_option_opens_by_saying_what_it_is_for():
    for path in (ROOT / "conf").rglob("*.yaml"):
        assert path.read_text().removeprefix("# @package _global_\n").startswith("# "), path


@pytest.mark.parametrize("model", sorted(set(options("model")) - {"gpt", "huggingface", "timm"}))
def test_every_image_model_trains(cli, model):
    cli(
        f"model={model}",
        "data.limit=8",
        "data.batch_size=4",
        "trainer.duration=2",
        "data.mean=[0.3,0.3,0.3]",
        "hydra.run.dir=run",
    )
    assert result("run")["status"] == "finished"


@pytest.mark.parametrize("optimizer", options("optimizer"))
def test_every_optimizer_learns(train, optimizer):
    overrides = [f"optimizer={optimizer}"]
    if optimizer.endswith("finetune"):  # its own rate is too low to show in so short a run
        overrides.append("optimizer.lr=0.003")
    overrides += ["model.width=64", "model.depth=2", "data.val_fraction=0"]
    run = train("run", *overrides, "trainer.duration=60")
    losses = column(run, "loss")
    assert sum(losses[-10:]) < 0.8 * sum(losses[:10])
    expected_fused = True if optimizer.startswith("adam") else None
    assert last(run)["optimizer"]["param_groups"][0].get("fused") is expected_fused


def test_any_torch_optimizer_plugs_in(train):
    run = train(
        "run", "optimizer=custom", "optimizer._target_=torch.optim.RMSprop", "+optimizer.alpha=0.9"
    )
    assert "square_avg" in last(run)["optimizer"]["state"][0]


@pytest.mark.parametrize("experiment", options("experiment"))
def test_data_model_and_optimizer_swap_under_every_experiment(train, experiment):
    run = train(
        "run",
        f"experiment={experiment}",
        "data=digits",
        "optimizer=adam",
        "trainer.duration=30",
        "--run",
    )
    assert result(run)["status"] == "finished"


def test_the_cifar_recipe_is_the_papers():
    app = App()
    config = app.job(app.compose(["experiment=cifar10_explicit"])).config
    recipe = {
        "name": "CIFAR10",
        "batch_size": 256,
        "crop_pad": 4,
        "flip": True,
        "val_fraction": 0,
        "limit": None,
        "mean": [0.4914, 0.4822, 0.4465],
        "std": [0.2023, 0.1994, 0.2010],
    }
    assert config["data"].items() >= recipe.items()
    assert config["model"]["depth"] == 20
    assert config["optimizer"]["_target_"] == "torch.optim.SGD"


def test_the_short_recipe_keeps_the_phases_shares(cli):
    cli("preview", "experiment=cifar10_explicit_short", "trainer.duration=80", "--csv=out.csv")
    assert column(".", "lr", "out.csv") == [0.01] + [0.1] * 39 + [0.01] * 20 + [0.001] * 20


@pytest.mark.parametrize(("kind", "parameters"), [(BottleneckNet, 617_546), (ResNet, 272_474)])
def test_models_have_their_published_sizes(kind, parameters):
    assert sum(p.numel() for p in kind((3, 32, 32), 10).parameters()) == parameters


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_gpt_cannot_see_ahead(norm):
    model = GPT((6,), 9, width=8, norm=norm)
    first, second = model(torch.tensor([[1, 2, 3, 4, 5, 6], [1, 2, 3, 8, 8, 8]]))
    assert torch.allclose(first[:3], second[:3], atol=1e-6)
    assert not torch.allclose(first[3], second[3], atol=1e-3)


def preview_experiment(cli, content, *overrides, status=0):
    """Save text or bytes as an experiment of the user's, and preview it into out.csv."""
    if isinstance(content, str):
        content = content.encode()
    Path("conf/experiment").mkdir(parents=True, exist_ok=True)
    Path("conf/experiment/mine.yaml").write_bytes(content)
    arguments = ["preview", "--config-dir=conf", "experiment=mine", "--csv=out.csv", *overrides]
    return cli(*arguments, status=status)


@pytest.mark.parametrize(
    "content",
    [
        EXPERIMENT,
        "\ufeff" + EXPERIMENT,
        EXPERIMENT.replace("\n", "\r\n"),
        EXPERIMENT.replace("\n", "\r"),
        EXPERIMENT.partition("\n")[2],
        f"\n# Mön titre\n---\n{EXPERIMENT}\n\n",
        EXPERIMENT.replace("\n", "  \n"),
    ],
)
def test_an_experiment_as_people_save_it(cli, content):
    preview_experiment(cli, content)
    assert column(".", "lr", "out.csv") == [0.01, 0.005]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (EXPERIMENT.encode("utf-16"), "mine.yaml: is not UTF-8"),
        (EXPERIMENT.replace("  lr", "\tlr"), "mine.yaml: line 5: YAML is indented with spaces"),
        (EXPERIMENT + "optimizer:\n  lr: 1\n", "duplicate key optimizer"),
        (EXPERIMENT.replace("1e-2", "0,01"), "optimizer.lr: must be a finite number"),
        (EXPERIMENT.replace("trainer", "Trainer"), "Trainer: unknown key. Did you mean trainer?"),
        ("\n", "mine.yaml: is empty"),
        ("just words", "mine.yaml: must be a mapping"),
        ("a: " + "[" * 999 + "]" * 999, "nests deeper"),
        (
            "a0: &a0 [1]\n"
            + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(30)),
            "aliases",
        ),
    ],
    ids=range(9),
)
def test_a_faulty_experiment_is_refused_by_name(cli, content, message):
    assert message in preview_experiment(cli, content, status=2).err


def test_an_experiments_rate_is_not_ignored_either(cli):
    output = preview_experiment(cli, EXPERIMENT, "scheduler=noam", status=2)
    assert "optimizer.lr: has no effect" in output.err
