"""A trial neither doubles nor drops a gradient hook, and a resume that loses one is refused."""

from pathlib import Path

import pytest
import torch
from torch import nn

import harness
from harness.checks.train_state import inspect_train_state
from harness.checks.trial import trial
from harness.tasks import Classification
from tests.checks.planted import Fault
from tests.support import result


def fit(fault, folder, **trainer):
    arguments = fault.arguments(**trainer)
    harness.fit(**arguments, folder=folder)
    return arguments["model"]


HOOKED_LAYERS = []


def halve(gradient):
    return gradient / 2


class HalvesFromTheStart(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register()

    def register(self):
        self.weight.register_hook(halve)


class NotesOnItself(HalvesFromTheStart):
    def register(self):
        self.has_hook = False

    def forward(self, x):
        if not self.has_hook:
            self.weight.register_hook(lambda gradient: gradient / 2)
            self.has_hook = True
        return super().forward(x)


class NotesOnItsWeight(NotesOnItself):
    def forward(self, x):
        if not hasattr(self.weight, "has_hook"):
            self.weight.register_hook(halve)
            self.weight.has_hook = True
        return nn.Linear.forward(self, x)


class NotesInAGlobal(NotesOnItself):
    def forward(self, x):
        if self not in HOOKED_LAYERS:
            self.weight.register_hook(halve)
            HOOKED_LAYERS.append(self)
        return nn.Linear.forward(self, x)


class RenewsItsHook(NotesOnItself):
    handle = None

    def forward(self, x):
        if self.training:
            if self.handle:
                self.handle.remove()
            self.handle = self.weight.register_hook(halve)
        return nn.Linear.forward(self, x)


@pytest.mark.parametrize("layer", [NotesOnItself, NotesOnItsWeight, NotesInAGlobal, RenewsItsHook])
def test_a_hook_that_a_pass_registers_acts_once_from_the_first_update(layer, caplog):
    expected = fit(Fault("", "", model=HalvesFromTheStart), "expected")
    halving = Fault("", "", model=layer)
    fit(halving, "run", stop_at=4)
    model = fit(halving, "run")
    assert torch.equal(model.weight, expected.weight)
    assert "gradient hooks" not in caplog.text


def test_a_trial_whose_hook_acted_before_its_time_is_refused():
    layer = nn.Linear(4, 3)
    state = inspect_train_state(layer, Classification(), torch.device("cpu"))
    with trial(state):
        layer.weight.register_hook(halve)
    layer.weight.sum().backward()

    layer.weight.register_hook(halve)
    with pytest.raises(harness.InputError, match=r"model\.weight.*gradient hook too early"):
        layer.weight.sum().backward()


class ReversesLater(harness.Hook):
    def on_fit_start(self, engine):
        engine.model.bias.register_hook(torch.neg)

    def on_step_start(self, engine):
        if engine.step == 2:
            engine.model.weight.register_hook(torch.neg)


def test_a_resume_that_has_lost_a_gradient_hook_is_refused(caplog):
    reversing = Fault("", "", hook=ReversesLater)
    fit(reversing, "run", stop_at=4)
    for _ in range(2):
        with pytest.raises(harness.InputError, match=r"hooks of model\.weight are not") as refusal:
            fit(reversing, "run")
    assert result("run")["step"] == 4

    Path(str(refusal.value).rpartition("remove ")[2]).unlink()  # as the message advises
    fit(reversing, "run")
    assert result("run")["status"] == "finished"
    assert caplog.text.count("the gradient hooks of model.weight are not those") == 1
    assert "model.bias" not in caplog.text
