"""A validation metric is that of the whole set, however it is cut into batches or among ranks."""

import json

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score
from torch import nn
from torch.nn import functional as F

import harness
from harness.tasks import Classification
from tests.commands import all_on_two_ranks
from tests.engine.test_own_model import fit
from tests.support import ROOT, TINY, column, hook, result, scalars
from tests.zoo import cases


@pytest.mark.parametrize("micro", [None, 1, 4])
@pytest.mark.parametrize("name", ["segmentation", "soft_labels"])
def test_accuracy_is_over_all_real_targets(name, micro):
    case = cases.CASES[name]()
    outcome = fit(case.model, data=case.data, micro_batch_size=micro)
    x, y = torch.utils.data.default_collate(case.data)
    y = y.argmax(1) if y.is_floating_point() else y
    hits = (case.model(x).argmax(1) == y)[y != -100]
    assert outcome.metrics["val_accuracy"] == pytest.approx(hits.float().mean().item())


def test_a_byte_label_is_never_taken_for_padding():
    assert Classification().loss_count((None, torch.tensor([156, 3], dtype=torch.uint8))) == 2


@pytest.mark.parametrize("classes", [3, 6])
def test_one_value_a_class_is_refused_even_where_there_are_as_many_examples(classes):
    class PerClass(Classification):
        def metrics(self, model, batch):
            return {**super().metrics(model, batch), "recall": model(batch[0]).softmax(1).mean(0)}

    with pytest.raises(harness.InputError, match="the metric recall has shape"):
        fit(nn.Linear(4, classes), task=PerClass())


@pytest.mark.parametrize(
    "options", [{"weight": torch.tensor([1.0, 10, 1])}, {"reduction": "sum"}, {"ignore_index": 1}]
)
def test_a_loss_that_is_no_mean_over_examples_is_named_before_training(options, caplog):
    class Unstated(harness.Task):
        def loss(self, model, batch):
            return F.cross_entropy(model(batch[0]), batch[1], **options)

    torch.manual_seed(0)
    data = [(3 * torch.randn(4), torch.tensor(i % 3)) for i in range(12)]
    fit(cases.net(), task=Unstated(), data=data, micro_batch_size=1, stop_at=1)
    assert "micro-batches and ranks change the update" in caplog.text
    assert "val_loss depends on the batch size" in caplog.text


def test_an_attribute_that_hides_a_method_of_the_task_is_refused():
    class Counting(Classification):
        loss_count = 0

    with pytest.raises(harness.InputError, match="loss_count is the name of a method"):
        fit(cases.net(), task=Counting())


def test_a_subclass_may_have_attributes_with_everyday_names():
    class Counting(Classification):
        step = "mine"
        device = None

    assert fit(cases.net(), task=Counting(), micro_batch_size=2).status == "finished"


def test_parts_of_a_loss_are_logged_as_means_over_the_whole_batch():
    for folder, micro in (("whole", None), ("cut", 4)):
        case = cases.CASES["a_task_with_parameters"]()
        x = torch.utils.data.default_collate(case.data)[0]
        outcome = fit(case.model, None, case.task, case.data, folder, micro_batch_size=micro)
        gap = F.mse_loss(case.model(x), case.task.teacher(x))
        assert outcome.metrics["val_gap"] == pytest.approx(gap.item(), rel=1e-5)
    assert column("cut", "gap") == pytest.approx(column("whole", "gap"), rel=1e-5)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_metric_of_the_whole_set_is_scikit_learns(cli, ranks):
    command = [override for override in TINY if "limit" not in override]
    command += ["task=custom", "task._target_=tests.user_code.Scored", "hydra.run.dir=run"]
    if ranks == 1:
        cli(*command)
    else:
        all_on_two_ranks(command)
    outcome = result("run")
    digits = np.load(ROOT / "harness/data/images/digits.npz")
    x = (digits["x_test"] / 255 - outcome["data"]["mean"][0]) / outcome["data"]["std"][0]
    guessed = harness.load_model("run")(torch.tensor(x).float()).argmax(1)
    each = f1_score(digits["y_test"], guessed, average=None)
    assert outcome["test"]["test_f1"] == pytest.approx(each.mean())
    assert [outcome["test"][f"test_each_{i}"] for i in range(10)] == pytest.approx(each)
    scored = json.loads(cli("evaluate", "run", "--json").out)
    assert scored == pytest.approx(outcome["metrics"] | outcome["test"])


def test_a_hooks_metric_is_logged_and_monitored_in_the_stated_direction(cli, train):
    watching = ["trainer.monitor=rise:max", "scheduler=plateau", "scheduler.monitor=rise"]
    patient = ["scheduler.patience=0", "hooks=early_stop", "hooks.early_stop.patience=1"]
    run = train("run", hook("Rising"), *watching, *patient, "trainer.eval_every=5")
    assert (
        column(run, "rise", "evals.csv") == [v for _, v in scalars(run, "rise")] == [5, 10, 15, 20]
    )
    assert result(run)["best"]["value"] == 20 and set(column(run, "lr")) == {0.003}
    assert "20.0000" in cli("report", run, "--metric=rise").out
    train("typo", hook("Rising"), "trainer.monitor=rice:max", status=2)
    assert "has no metric rice. Did you mean rise?" in train.said.err
