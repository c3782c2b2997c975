"""Fine-tuning image models, compared with timm, torchvision and scikit-learn."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn import metrics
from torch.nn import functional as F

import harness
from tests.support import amended, assert_same_run, column, last, result, table

TIMM = ["model=timm", "model.name=vit"]
SCORES = "task.scores=[f1,precision,recall,balanced_accuracy,auroc]"


def predictions(model, transform, folder, classes):
    """Return the model's logits for the images in a folder of class folders, and their labels."""
    files = sorted(Path(folder).glob("*/*"))
    images = torch.stack([transform(Image.open(file)) for file in files])
    labels = torch.tensor([classes.index(file.parent.name) for file in files])
    with torch.no_grad():
        return model.eval()(images), labels


def last_rates(folder):
    """Return the rate of each parameter, by name, in a run's last checkpoint."""
    rates = {}
    for group in last(folder)["optimizer"]["param_groups"]:
        for name in group["members"]:
            rates[name] = group["lr"]
    return rates


def changed_weights(folder, initial_model):
    """Return the names of the weights in a run's last checkpoint that differ from a model's."""
    initial = initial_model.state_dict()
    weights = last(folder)["model"]
    return [name for name in weights if not torch.equal(weights[name], initial[name])]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("size", [None, 16])
def test_an_export_gives_the_logged_scores_in_timm_alone(cli, photos, published, size):
    import timm

    cli(*TIMM, *photos, SCORES, f"data.image_size={size or 'null'}", "hydra.run.dir=run")
    shutil.rmtree("vit")
    cli("export", "run", "--out", "out")
    model = timm.create_model("local-dir:out", pretrained=True)
    settings = timm.data.resolve_data_config(model=model)
    assert settings["input_size"] == (3, size or 32, size or 32)
    assert settings["mean"] == [0.1, 0.2, 0.3]

    classes = json.loads(Path("out/preprocessing.json").read_text())["classes"]
    logits, y = predictions(model, timm.data.create_transform(**settings), "more", classes)
    predicted = logits.argmax(1)
    assert result("run")["metrics"] == pytest.approx(
        {
            "val_loss": F.cross_entropy(logits, y).item(),
            "val_accuracy": metrics.accuracy_score(y, predicted),
            "val_f1": metrics.f1_score(y, predicted, average="macro"),
            "val_precision": metrics.precision_score(y, predicted, average="macro"),
            "val_recall": metrics.recall_score(y, predicted, average="macro"),
            "val_balanced_accuracy": metrics.balanced_accuracy_score(y, predicted),
            "val_auroc": metrics.roc_auc_score(y, logits.softmax(1), multi_class="ovr"),
        },
        rel=1e-5,
    )
    assert "nothing is overwritten" in cli("export", "run", "--out", "out", status=2).err


@pytest.mark.filterwarnings("ignore")
def test_scores_leave_out_a_class_that_the_set_lacks():
    from harness.tasks.scores import Scores

    torch.manual_seed(0)
    logits = torch.randn(40, 4)
    logits[:, 3] -= 9  # class 2 is predicted and absent, and class 3 is neither
    y = torch.randint(2, (40,))
    scores = Scores(["f1", "balanced_accuracy", "auroc"])
    for batch_logits, batch_labels in zip(logits.split(7), y.split(7), strict=True):
        scores.update(batch_logits, batch_labels)
    assert {name: float(value) for name, value in scores.compute().items()} == pytest.approx(
        {
            "f1": metrics.f1_score(y, logits.argmax(1), average="macro"),
            "balanced_accuracy": metrics.balanced_accuracy_score(y, logits.argmax(1)),
            "auroc": np.mean(
                [metrics.roc_auc_score(y == c, logits.softmax(1)[:, c]) for c in (0, 1)]
            ),
        }
    )


def test_layers_have_timms_rates_and_the_backbone_waits(cli, photos, published):
    from timm.optim import param_groups_layer_decay

    settings = [
        *TIMM,
        *photos,
        "optimizer.layer_decay=0.5",
        "hooks=thaw",
        "hooks.thaw.at=3",
        "scheduler=constant",
    ]
    cli(*settings, "hydra.run.dir=straight")
    cli(*settings, "trainer.stop_at=3", "hydra.run.dir=run")
    assert changed_weights("run", published) == ["head.weight", "head.bias"]

    shutil.rmtree("vit")
    cli("resume", "run")
    assert_same_run("run", "straight")
    assert changed_weights("run", published) == list(published.state_dict())

    names = {parameter: name for name, parameter in published.named_parameters()}
    timm_rates = {}
    for group in param_groups_layer_decay(published, layer_decay=0.5):
        for parameter in group["params"]:
            timm_rates[names[parameter]] = 0.002 * group["lr_scale"]
    assert last_rates("run") == timm_rates


def test_any_models_blocks_are_its_layers_and_a_group_keeps_its_schedule(train):
    bias_group = [
        "+optimizer.groups={plain:{match:*.bias,lr_scale:2}}",
        "+scheduler.groups.plain._target_=harness.schedules.Constant",
    ]
    settings = ["model=transformer", "optimizer.layer_decay=0.5", "scheduler=linear"]
    rates = last_rates(train("run", *settings, *bias_group))
    layer_scales = {"embed": 1 / 8, "blocks.0.qkv": 1 / 4, "blocks.1.out": 1 / 2, "head": 1}
    for layer, scale in layer_scales.items():
        # The weights' rate has fallen to a twentieth. That of the biases is constant, and doubled.
        assert rates[f"{layer}.weight"] == pytest.approx(0.003 / 20 * scale)
        assert rates[f"{layer}.bias"] == pytest.approx(0.006 * scale)


def test_preview_shows_layers_and_the_thaw(cli):
    output = cli(
        "preview",
        "model=timm",
        "scheduler=constant",
        "optimizer.layer_decay=0.5",
        "hooks=thaw",
        "--csv",
        "out.csv",
    )
    assert "frozen until update 120" in output.out
    rows = table("out.csv")
    assert [float(rows[k]["lr_thaw"]) for k in (119, 120)] == [0, 0.003]
    assert float(rows[0]["lr_4_down"]) == 0.003 / 16


@pytest.mark.parametrize(
    ("setting", "weights"),
    [("balanced", [21 / 36, 21 / 18, 21 / 9]), ("{dog:5}", [1.0, 5, 1]), ("[1,0,2]", [1.0, 0, 2])],
)
def test_class_weights_give_the_whole_batchs_weighted_loss(cli, photos, setting, weights):
    from torchvision.transforms.functional import to_tensor

    replaced = ("data.batch", "optimizer")
    settings = [override for override in photos if not override.startswith(replaced)]
    settings += ["model=mlp", "optimizer.lr=0", "data.batch_size=21", "data.mean=0", "data.std=1"]
    cli(
        *settings,
        f"task.class_weights={setting}",
        "trainer.micro_batch_size=2",
        "hydra.run.dir=run",
    )

    model = harness.load_model("run")
    classes = ["cat", "dog", "train"]
    logits, labels = predictions(model, to_tensor, "photos", classes)
    weighted_loss = F.cross_entropy(logits, labels, torch.tensor(weights)).item()
    assert column("run", "loss")[0] == pytest.approx(weighted_loss, rel=1e-5)

    logits, labels = predictions(model, to_tensor, "more", classes)
    unweighted_loss = F.cross_entropy(logits, labels).item()
    assert result("run")["metrics"]["val_loss"] == pytest.approx(unweighted_loss, rel=1e-5)


def test_torchvisions_weights_are_loaded_under_a_new_head(cli, photos, monkeypatch):
    import torchvision

    monkeypatch.setenv("TORCH_HOME", str(Path("torch").absolute()))
    Path("torch/hub/checkpoints").mkdir(parents=True)
    weights = torchvision.models.squeezenet1_1().state_dict()
    url = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url
    file = Path("torch/hub/checkpoints", Path(url).name)  # where a download would be cached
    torch.save(weights, file)
    cli(
        "model=torchvision",
        "model.name=squeezenet1_1",
        "model.pretrained=true",
        *photos,
        "data.image_size=32",
        "hooks=thaw",
        "hooks.thaw.at=100%",
        "hydra.run.dir=run",
    )
    file.unlink()
    model = harness.load_model("run")
    assert torch.equal(model.features[0].weight, weights["features.0.weight"])
    assert model.classifier[1].out_channels == 3
    assert result("run")["data"]["mean"] == [0.485, 0.456, 0.406]


def test_a_head_of_another_size_is_warned_of(cli, photos):
    output = cli("model=mlp", "+model.num_classes=1000", *photos)
    assert "gives 1,000 outputs, and the data has 3 classes" in output.err


def test_more_validation_sets_are_scored_capped_and_monitored(cli, photos):
    cli(
        "model=mlp",
        *photos,
        "data.extra_val={same:more}",
        "data.val_limit=5",
        "trainer.monitor=val_same_loss",
        "hydra.run.dir=run",
    )
    logged = result("run")["metrics"]
    assert logged["val_same_loss"] == logged["val_loss"]
    correct_of_five = round(logged["val_accuracy"] * 5, 5)
    assert correct_of_five.is_integer()
    assert result("run")["best"]["metric"] == "val_same_loss"
    assert json.loads(cli("evaluate", "run", "--json").out) == logged


def test_folders_that_are_sets_are_never_taken_for_classes(cli, photos):
    Path("data").mkdir()
    Path("photos").rename("data/seg_train")
    Path("more").rename("data/seg_test")
    output = cli("data=image_folder", "data.path=data", "data.val_fraction=0.2", status=2)
    assert "seg_test/ is no class" in output.err


def test_any_models_export_loads_strictly(cli, train):
    run = train("run", "hooks=average")
    cli("export", run, "--out", "out", "--best")
    torch.testing.assert_close(
        load_file("out/model.safetensors"), harness.load_model(run, best=True).state_dict()
    )
    again = train("again", "init_from=out/model.safetensors", "optimizer.lr=0")
    assert result(again)["best"]["value"] == result(run)["best"]["value"]


def test_an_option_without_its_library_gives_the_pip_line(cli, monkeypatch):
    monkeypatch.setattr("harness.errors.find_spec", lambda name: None)
    extras = {"model=timm": "timm", "task.scores=[f1]": "scores", "hooks=wandb": "wandb"}
    for override, extra in extras.items():
        assert f"pip install 'lr-harness[{extra}]'" in cli(override, status=2).err


def test_an_export_gets_a_new_head_for_as_many_other_classes(cli, photos, published):
    settings = amended(photos, "model=timm", "trainer.duration=1", "optimizer.lr=1e-30")
    refusal = cli(*settings, "model.name=vit", "data.image_size=20", status=2).err
    assert "data.image_size: is 20 by 20, and must be a multiple" in refusal
    cli(*settings, "model.name=vit", "hydra.run.dir=first")
    cli("export", "first", "--out", "out")
    cli(*settings, "model.name=out", "seed=1", "hydra.run.dir=same")
    for root in ("photos", "more"):
        Path(root, "cat").rename(Path(root, "zebra"))
    cli(*settings, "model.name=out", "seed=1", "hydra.run.dir=other")
    first, same, other = map(harness.load_model, ["first", "same", "other"])
    assert torch.allclose(first.head.weight, same.head.weight)
    assert not torch.allclose(first.head.weight, other.head.weight)
    assert torch.allclose(first.pos_embed, other.pos_embed)
