"""A trial leaves no gradient hook behind, and a resume is refused for one that it has lost."""

from pathlib import Path

import pytest
import torch
from torch import nn

import harness
from tests.checks.planted import Fault
from tests.support import result


def fit(fault, folder, **trainer):
    arguments = fault.arguments(**trainer)
    harness.fit(**arguments, folder=folder)
    return arguments["model"]


class HalvesItsGradient(nn.Linear):
    """Registers a hook in its first pass, and notes that on itself or on its weight."""

    def __init__(self, notes_on_weight):
        super().__init__(4, 3)
        self.notes_on_weight = notes_on_weight

    def forward(self, x):
        holder = self.weight if self.notes_on_weight else self
        if not hasattr(holder, "has_hook"):
            self.weight.register_hook(lambda gradient: gradient / 2)
            holder.has_hook = True
        return super().forward(x)


@pytest.mark.parametrize("notes_on_weight", [False, True])
def test_a_hook_that_the_first_pass_registers_is_there_once(notes_on_weight, caplog):
    halving = Fault("", "", model=lambda: HalvesItsGradient(notes_on_weight))
    for model in (fit(halving, "run", stop_at=4), fit(halving, "run")):
        (gradient,) = torch.autograd.grad(model.weight.sum(), model.weight)
        assert gradient.unique().tolist() == [0.5]
    assert "gradient hooks" not in caplog.text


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
