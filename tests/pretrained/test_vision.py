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
from tests.support import assert_same_run, column, last, result, table

TIMM = ["model=timm", "model.name=vit"]
SCORES = "task.scores=[f1,precision,recall,balanced_accuracy,auroc]"


def predictions(model, transform, folder, classes):
    files = sorted(Path(folder).glob("*/*"))
    with torch.no_grad():
        logits = model.eval()(torch.stack([transform(Image.open(file)) for file in files]))
    return logits, [classes.index(file.parent.name) for file in files]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("size", [None, 16])
def test_an_export_gives_the_logged_scores_in_timm_alone(cli, photos, published, size):
    import timm

    cli(*TIMM, *photos, SCORES, f"data.image_size={size or 'null'}", "hydra.run.dir=run")
    shutil.rmtree("vit")
    cli("export", "run", "--out", "out")
    model = timm.create_model("local-dir:out", pretrained=True)
    settings = timm.data.resolve_data_config(model=model)
    assert settings["input_size"] == (3, size or 32, size or 32) and settings["mean"] == [
        0.1,
        0.2,
        0.3,
    ]
    classes = json.loads(Path("out/preprocessing.json").read_text())["classes"]
    logits, y = predictions(model, timm.data.create_transform(**settings), "more", classes)
    guess = logits.argmax(1)
    assert result("run")["metrics"] == pytest.approx(
        {
            "val_loss": F.cross_entropy(logits, torch.tensor(y)).item(),
            "val_accuracy": metrics.accuracy_score(y, guess),
            "val_f1": metrics.f1_score(y, guess, average="macro"),
            "val_precision": metrics.precision_score(y, guess, average="macro"),
            "val_recall": metrics.recall_score(y, guess, average="macro"),
            "val_balanced_accuracy": metrics.balanced_accuracy_score(y, guess),
            "val_auroc": metrics.roc_auc_score(y, logits.softmax(1), multi_class="ovr"),
        },
        rel=1e-5,
    )
    assert "nothing is overwritten" in cli("export", "run", "--out", "out", status=2).err


@pytest.mark.filterwarnings("ignore")
def test_scores_leave_out_a_class_that_the_set_lacks():
    from harness.tasks.scores import Scores

    torch.manual_seed(0)
    logits, y = torch.randn(40, 4) - 9 * torch.eye(4)[3], torch.randint(2, (40,))
    scores = Scores(["f1", "balanced_accuracy", "auroc"])
    for piece in zip(logits.split(7), y.split(7), strict=True):
        scores.update(*piece)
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
    start = published.state_dict()
    moved = [name for name, p in last("run")["model"].items() if not torch.equal(p, start[name])]
    assert moved == ["head.weight", "head.bias"]
    shutil.rmtree("vit")
    cli("resume", "run")
    assert_same_run("run", "straight")
    assert not any(torch.equal(p, start[name]) for name, p in last("run")["model"].items())
    names = {p: name for name, p in published.named_parameters()}
    theirs = {
        names[p]: 0.002 * g["lr_scale"]
        for g in param_groups_layer_decay(published, layer_decay=0.5)
        for p in g["params"]
    }
    assert {
        n: g["lr"] for g in last("run")["optimizer"]["param_groups"] for n in g["members"]
    } == theirs


def test_any_models_blocks_are_its_layers_and_a_group_keeps_its_schedule(train):
    own = [
        "+optimizer.groups={plain:{match:*.bias,lr_scale:2}}",
        "+scheduler.groups.plain._target_=harness.schedules.Constant",
    ]
    run = train("run", "model=transformer", "optimizer.layer_decay=0.5", "scheduler=linear", *own)
    rates = {n: g["lr"] for g in last(run)["optimizer"]["param_groups"] for n in g["members"]}
    for name, scale in {
        "embed": 1 / 8,
        "blocks.0.qkv": 1 / 4,
        "blocks.1.out": 1 / 2,
        "head": 1,
    }.items():
        assert (rates[f"{name}.weight"], rates[f"{name}.bias"]) == pytest.approx(
            (0.003 / 20 * scale, 0.006 * scale)
        )


def test_preview_shows_layers_and_the_thaw(cli):
    said = cli(
        "preview",
        "model=timm",
        "scheduler=constant",
        "optimizer.layer_decay=0.5",
        "hooks=thaw",
        "--csv",
        "out.csv",
    )
    assert "frozen until update 120" in said.out
    rows = table("out.csv")
    assert [float(rows[k]["lr_thaw"]) for k in (119, 120)] == [0, 0.003]
    assert float(rows[0]["lr_4_down"]) == 0.003 / 16


@pytest.mark.parametrize(
    ("typed", "weights"),
    [("balanced", [21 / 36, 21 / 18, 21 / 9]), ("{dog:5}", [1.0, 5, 1]), ("[1,0,2]", [1.0, 0, 2])],
)
def test_class_weights_give_the_whole_batchs_weighted_loss(cli, photos, typed, weights):
    from torchvision.transforms.functional import to_tensor

    settings = [o for o in photos if not o.startswith(("data.batch", "optimizer"))]
    settings += ["model=mlp", "optimizer.lr=0", "data.batch_size=21", "data.mean=0", "data.std=1"]
    cli(*settings, f"task.class_weights={typed}", "trainer.micro_batch_size=2", "hydra.run.dir=run")
    seen = [
        predictions(harness.load_model("run"), to_tensor, f, ["cat", "dog", "train"])
        for f in ("photos", "more")
    ]
    (logits, y), (val_logits, val_y) = ((z, torch.tensor(y)) for z, y in seen)
    assert column("run", "loss")[0] == pytest.approx(
        F.cross_entropy(logits, y, torch.tensor(weights)).item(), rel=1e-5
    )
    assert result("run")["metrics"]["val_loss"] == pytest.approx(
        F.cross_entropy(val_logits, val_y).item(), rel=1e-5
    )


def test_torchvisions_weights_are_loaded_under_a_new_head(cli, photos, monkeypatch):
    import torchvision

    monkeypatch.setenv("TORCH_HOME", str(Path("torch").absolute()))
    Path("torch/hub/checkpoints").mkdir(parents=True)
    weights = torchvision.models.squeezenet1_1().state_dict()
    file = Path(
        "torch/hub/checkpoints",
        torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2],
    )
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
    assert model.classifier[1].out_channels == 3 and result("run")["data"]["mean"] == [
        0.485,
        0.456,
        0.406,
    ]


def test_a_head_of_another_size_is_warned_of(cli, photos):
    said = cli("model=mlp", "+model.num_classes=1000", *photos)
    assert "gives 1,000 outputs, and the data has 3 classes" in said.err


def test_more_validation_sets_are_scored_capped_and_monitored(cli, photos):
    cli(
        "model=mlp",
        *photos,
        "data.extra_val={same:more}",
        "data.val_limit=5",
        "trainer.monitor=val_same_loss",
        "hydra.run.dir=run",
    )
    found = result("run")
    assert found["metrics"]["val_same_loss"] == found["metrics"]["val_loss"]
    assert (
        round(found["metrics"]["val_accuracy"] * 5, 5) % 1 == 0
        and found["best"]["metric"] == "val_same_loss"
    )
    assert json.loads(cli("evaluate", "run", "--json").out) == found["metrics"]


def test_folders_that_are_sets_are_never_taken_for_classes(cli, photos):
    Path("data").mkdir()
    Path("photos").rename("data/seg_train")
    Path("more").rename("data/seg_test")
    said = cli("data=image_folder", "data.path=data", "data.val_fraction=0.2", status=2)
    assert "seg_test/ is no class" in said.err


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
    for typed, extra in {
        "model=timm": "timm",
        "task.scores=[f1]": "scores",
        "hooks=wandb": "wandb",
    }.items():
        assert f"pip install 'lr-harness[{extra}]'" in cli(typed, status=2).err
