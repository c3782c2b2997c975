"""`fit` leaves its caller's process as it found it, and knows when its arguments have changed."""

import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import harness
from harness.data import Datasets
from harness.schedules import Constant
from harness.tasks import Classification

ROWS = [(torch.tensor([index / 9, 1 - index / 4]), index % 2) for index in range(9)]


def fit(model, task=None, folder="run", hooks=None, parameters=None, **trainer):
    return harness.fit(
        model=model,
        optimizer=torch.optim.SGD(parameters or model.parameters(), 0.1),
        schedule=Constant(),
        data=Datasets(train=ROWS, val=ROWS, batch_size=3),
        task=task or Classification(),
        trainer=harness.Trainer(duration=4, device="cpu", **trainer),
        folder=folder,
        hooks={"tensorboard": None, **(hooks or {})},
    )


def network(width=4, activation=nn.ReLU, dropout=0.1):
    return nn.Sequential(
        nn.Linear(2, width), activation(), nn.Dropout(dropout), nn.Linear(width, 2)
    )


class Weighted(harness.Task):
    def __init__(self, weight):
        self.weight = weight

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]) * torch.as_tensor(self.weight).sum()


def test_the_callers_generators_go_on_as_if_fit_had_not_been_called():
    def trials(train):
        random.seed(1)
        np.random.seed(1)
        torch.manual_seed(1)
        draws = []
        for trial in range(4):
            model = network()
            draws.append((random.random(), np.random.rand(), model[0].weight.sum().item()))
            train(model, trial)
        return draws

    # The third call finds a finished run, and the second a paused one.
    def train(model, trial):
        fit(model, folder=f"run-{trial // 3}", stop_at=2 if trial == 0 else None)

    assert trials(train) == trials(lambda model, trial: None)


def test_the_callers_settings_of_torch_are_put_back():
    def settings():
        return torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()

    before = settings()
    fit(network(), threads=before[0] + 1, deterministic=True)
    assert settings() == before


@pytest.mark.parametrize("stop_at", [None, 2], ids=["finished", "paused"])
@pytest.mark.parametrize(
    ("old", "new"),
    [(1, 100), (torch.tensor([1.0, 2]), torch.tensor([2.0, 1]))],
    ids=["number", "tensor"],
)
def test_a_task_with_another_argument_is_refused(old, new, stop_at):
    fit(network(), Weighted(old), stop_at=stop_at)
    with pytest.raises(harness.InputError, match=r"task\.weight"):
        fit(network(), Weighted(new))
    assert fit(network(), Weighted(old)).status == "finished"


@pytest.mark.parametrize(
    "change", [{"activation": nn.Tanh}, {"width": 5}, {"dropout": 0.2}], ids=str
)
def test_a_model_with_other_layers_is_refused(change):
    fit(network())
    with pytest.raises(harness.InputError, match=r"model\.architecture"):
        fit(network(**change))


def test_an_edited_forward_is_refused_on_a_finished_run():
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(activation(x))

    activation = torch.relu
    fit(Net(2, 2))
    activation = torch.cos
    with pytest.raises(harness.InputError, match="model or task: has changed"):
        fit(Net(2, 2))


def test_what_training_changed_in_the_same_objects_is_no_change():
    class Raise(harness.Hook):
        def on_step_end(self, engine):
            engine.model[2].p = engine.step / 10

    model = network()
    fit(model, hooks={"raise": Raise()}, stop_at=2)
    assert fit(model, hooks={"raise": Raise()}).status == "finished"
    assert fit(network(), hooks={"raise": Raise()}).status == "finished"


def test_report_tells_models_of_two_widths_apart(cli):
    fit(network(width=2), folder="runs/narrow")
    fit(network(width=64), folder="runs/wide")
    said = cli("report", "runs/narrow", "runs/wide").out
    assert "12 parameters" in said
    assert "322 parameters" in said


def test_other_frozen_parameters_are_refused():
    fit(network())
    model = network()
    model[0].requires_grad_(False)
    with pytest.raises(harness.InputError, match=r"model\.frozen_parameters.*0\.weight"):
        fit(model)


def test_an_optimizer_of_other_parameters_is_refused():
    def in_groups(*layers):
        model = network()
        fit(model, parameters=[{"params": model[layer].parameters()} for layer in layers])

    in_groups(0, 3)
    in_groups(0, 3)
    with pytest.raises(harness.InputError, match=r"optimizer\.in_later_groups"):
        in_groups(3, 0)

    fit(network(), folder="whole")
    model = network()
    with pytest.raises(harness.InputError, match=r"optimizer\.left_out.*0\.weight"):
        fit(model, folder="whole", parameters=model[3].parameters())


class Thaw(harness.Hook):
    def __init__(self, wait, log):
        self.wait = wait
        self.log = log

    def on_step_end(self, engine):
        self.log.append(engine.step)
        engine.model.requires_grad_(True)


def test_a_hook_with_another_argument_is_refused_but_not_for_what_it_did():
    model = network()
    model[0].requires_grad_(False)
    log = []
    fit(model, hooks={"thaw": Thaw(1, log)}, stop_at=2)
    with pytest.raises(harness.InputError, match=r"hooks\.thaw\.wait"):
        fit(model, hooks={"thaw": Thaw(2, log)})
    assert fit(model, hooks={"thaw": Thaw(1, log)}).status == "finished"


@dataclass
class Settings:
    temperature: float
    seed: int
    api_key: str


class Configured(nn.Linear):
    def __init__(self, config):
        super().__init__(2, 2)
        self.config = config


@pytest.mark.parametrize("kind", [Settings, dict, SimpleNamespace])
def test_the_fields_of_a_config_object_are_settings(kind, cli, tmp_path):
    def train(temperature, seed, folder):
        config = kind(temperature=temperature, seed=seed, api_key=f"made-up-{seed}")
        fit(Configured(config), folder=folder)

    train(1.5, 0, "runs/a")
    train(1.5, 1, "runs/a")
    with pytest.raises(harness.InputError, match=r"model\.config\.temperature"):
        train(2.5, 0, "runs/a")
    train(2.5, 0, "runs/b")
    assert "temperature" in cli("report", "runs/a", "runs/b").out
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert files
    assert not any(b"made-up" in path.read_bytes() for path in files)


class WarmsUpBesideACache(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.length = 0
        self.table = None
        self.passes = 0

    def forward(self, x):
        if len(x) > self.length:
            self.length = len(x)
            self.table = torch.ones(len(x), 1)
        self.passes += self.training
        return super().forward(x) * self.table[: len(x)] * (3 if self.passes > 3 else 1)


def test_a_counter_beside_a_cache_lasts_through_a_resume():
    def build():
        torch.manual_seed(0)
        return WarmsUpBesideACache()

    straight = build()
    fit(straight, folder="straight")
    fit(build(), stop_at=1)
    resumed = build()
    fit(resumed)
    assert resumed.passes == straight.passes == 4
    assert torch.equal(resumed.weight, straight.weight)


def test_a_resume_names_a_lost_tensor_that_no_loss_is_checked_for(caplog):
    class Centred(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            self.centre = torch.zeros(2)

        def forward(self, x):
            if self.training:
                self.centre = (self.centre + x.mean(0)) / 2
            return super().forward(x - self.centre)

    fit(Centred(), stop_at=2)
    caplog.clear()
    fit(Centred())
    assert "model.centre had changed" in caplog.text
