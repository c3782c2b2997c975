"""Tasks and models for which a trial before training, or an evaluation, is not like an update."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import default_collate

import harness
from harness.data import Datasets
from harness.schedules import Constant
from harness.tasks import Classification, NextToken, OwnLoss
from tests.support import column
from tests.zoo.cases import cross_entropy, net, points, text


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def fit(model, task, train, val=None, **trainer):
    return harness.fit(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        schedule=Constant(),
        data=Datasets(train=train, val=val or train, batch_size=14),
        task=task,
        trainer=harness.Trainer(**{"duration": 1, "device": "cpu"} | trainer),
        folder="run",
    )


def test_a_buffer_that_metrics_fill_is_there_to_summarize():
    class Confusion(harness.Task, nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(()))

        def loss(self, model, batch):
            return cross_entropy(model, batch, None)

        def metrics(self, model, batch):
            self.seen += len(batch[0])
            return super().metrics(model, batch)

        def summarize(self, means):
            return means | {"seen": self.seen}

    assert fit(net(), Confusion(), points(), duration=2).metrics["val_seen"] == 14


def test_a_layer_sets_itself_up_from_a_training_batch_and_its_flag_is_named_on_resume():
    class Centred(nn.Linear):
        ready = False

        def forward(self, x):
            if not self.ready:
                self.bias.data.zero_()
                self.bias.data[0] = x.mean()
                self.ready = True
            return super().forward(x)

    model = Centred(4, 3)
    alone = Centred(4, 3)
    train = points()
    val = [(x + 9, y) for x, y in train]
    alone.load_state_dict(model.state_dict())
    fit(model, Classification(), train, val, duration=2, stop_at=1)
    assert column("run", "loss") == pytest.approx(
        [cross_entropy(alone, default_collate(train), 0).item()]
    )
    with pytest.raises(harness.InputError, match=r"model\.ready"):
        fit(Centred(4, 3), Classification(), train, val, duration=2)


def test_a_teachers_gradient_takes_no_part_in_clipping():
    class Distil(harness.Task):
        def __init__(self):
            self.teacher = net().eval()

        def loss(self, model, batch):
            return 99 * F.mse_loss(model(batch[0]), self.teacher(batch[0]))

    model = net()
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    fit(model, Distil(), points(), grad_clip=0.5)
    change = nn.utils.parameters_to_vector(model.parameters()) - before
    assert change.norm().item() == pytest.approx(0.05, rel=1e-4)


def test_a_loss_may_need_train_mode_and_training_batches():
    class Detector(nn.Linear):
        def forward(self, x, y=None):
            return F.cross_entropy(super().forward(x), y) if self.training else super().forward(x)

    class Detect(OwnLoss):
        def metrics(self, model, batch):
            return {"loss": F.cross_entropy(model(batch["x"]), batch["y"])}

    val = [{"x": x, "y": y} for x, y in points()]
    model = Detector(4, 3)
    logged = fit(model, Detect(), points(), val, micro_batch_size=2).metrics["val_loss"]
    assert logged == pytest.approx(
        Detect().metrics(model.eval(), default_collate(val))["loss"].item()
    )


def test_labels_are_shifted_though_the_first_rows_have_none():
    rows = text()
    model = nn.Embedding(11, 11)
    batch = default_collate(rows)
    expected = F.cross_entropy(
        model(batch["input_ids"][:, :-1]).transpose(1, 2), batch["labels"][:, 1:]
    ).item()
    fit(model, NextToken(), rows, [rows[3]] * 9 + rows, micro_batch_size=1)
    assert column("run", "loss") == pytest.approx([expected])


def test_a_class_attribute_that_an_argument_would_hide_is_refused():
    class Weighted(Classification):
        class_weights = torch.tensor([1.0, 5, 1])

    with pytest.raises(harness.InputError, match="sets class_weights in its class body"):
        fit(net(), Weighted(), points())


def test_a_subclass_may_weight_its_examples_and_classes_itself():
    class Weighted(Classification):
        weight_of_class = torch.tensor([1.0, 5, 1])

        def loss(self, model, batch):
            x, y, example_weights = batch
            losses = F.cross_entropy(model(x), y, self.weight_of_class, reduction="none")
            return (losses * example_weights).mean()

        def metrics(self, model, batch):
            return super().metrics(model, batch[:2])

    rows = [(x, y, torch.rand(())) for x, y in points()]
    model = net()
    x, y, weight = default_collate(rows)
    losses = F.cross_entropy(model(x), y, reduction="none")
    expected = (losses * weight * (1 + 4 * (y == 1))).mean().item()
    fit(model, Weighted(), rows, micro_batch_size=3)
    assert column("run", "loss") == pytest.approx([expected])
