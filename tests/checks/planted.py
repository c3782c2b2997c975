"""Models, tasks and hooks that each have one fault, of a kind that the product has no case for."""

import itertools
import random
from collections import deque
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import harness
from harness.data import Datasets
from harness.schedules import Constant
from harness.tasks import Classification
from tests.zoo.cases import points


class Scaled(nn.Module):
    """A linear layer whose output a subclass scales while it trains."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)

    def forward(self, x):
        logits = self.linear(x)
        return logits * self.scale(x) if self.training else logits


class StateInAList(Scaled):
    def __init__(self):
        super().__init__()
        self.history = []

    def scale(self, x):
        self.history.append(float(x.mean()))
        return 1 + len(self.history) / 5


class StateInADict(Scaled):
    def __init__(self):
        super().__init__()
        self.statistics = {"mean": 0.0}

    def scale(self, x):
        self.statistics["mean"] += float(x.abs().mean())
        return 1 + self.statistics["mean"]


class StateInAClosure(Scaled):
    def __init__(self):
        super().__init__()
        calls = 0

        def scale(x):
            nonlocal calls
            calls += 1
            return 1 + calls / 5

        self.scale = scale


class StateInAnIterator(Scaled):
    def __init__(self):
        super().__init__()
        self.counter = itertools.count(1)

    def scale(self, x):
        return next(self.counter) / 2


class PrivateGenerator(Scaled):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def scale(self, x):
        return 3 * torch.rand((), generator=self.generator)


class UnseededGenerator(Scaled):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng()

    def scale(self, x):
        return 3 * self.generator.random()


class EvalWithASideEffect(Scaled):
    def __init__(self):
        super().__init__()
        self.switches = []

    def train(self, mode=True):
        if not mode:
            self.switches.append("eval")
        return super().train(mode)

    def scale(self, x):
        return 1 + len(self.switches)


class StateThatMattersLater(Scaled):
    def __init__(self):
        super().__init__()
        self.seen = []

    def scale(self, x):
        self.seen.append(len(x))
        return 2 if len(self.seen) > 1000 else 1


class SummedLoss(harness.Task):
    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], reduction="sum")


class RootOfTheMean(harness.Task):
    def loss(self, model, batch):
        return model(batch[0]).pow(8).mean().sqrt()


class TaskWithAQueue(Classification):
    def __init__(self):
        super().__init__()
        self.queue = deque(maxlen=8)

    def loss(self, model, batch):
        if model.training:
            self.queue.append(float(batch[0].abs().mean()))
        return super().loss(model, batch) * (1 + sum(self.queue))


class TaskWithAGenerator(Classification):
    def __init__(self):
        super().__init__()
        self.noise = random.Random(0)

    def loss(self, model, batch):
        return super().loss(model, batch) * (1 + self.noise.random())


class HookWithNoStateDict(harness.Hook):
    def __init__(self):
        self.updates = 0

    def on_gradients(self, engine):
        self.updates += 1
        for parameter in engine.model.parameters():
            parameter.grad /= self.updates


class HookThatLeavesEvalMode(harness.Hook):
    def on_eval_end(self, engine, metrics):
        engine.model.eval()


class ReporterThatTrains(harness.Hook):
    reports_only = True

    def on_step_end(self, engine):
        for parameter in engine.model.parameters():
            parameter.data.mul_(0.9)


class Fault(NamedTuple):
    """One faulty part, with the line of `check` that must fail and the words that it must have."""

    line: str
    words: str
    model: object = lambda: nn.Linear(4, 3)
    task: object = Classification
    hook: object = lambda: None

    def arguments(self, **trainer):
        """Return the arguments of `fit`, but for the folder."""
        torch.manual_seed(0)
        model = self.model()
        rows = points()
        return {
            "model": model,
            "optimizer": torch.optim.SGD(model.parameters(), 0.1),
            "schedule": Constant(),
            "data": Datasets(train=rows, val=rows, batch_size=6),
            "task": self.task(),
            "trainer": harness.Trainer(duration=8, device="cpu", **trainer),
            "hooks": {"tensorboard": None, "mine": self.hook()},
        }


def _with_dropout():
    return nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.5), nn.Linear(16, 3))


RESUME = "paused and resumed"
EVALUATIONS = "with evaluations and saves"
MICRO_BATCHES = "in micro-batches of 3"

LOST_STATE = {
    "a list": Fault(RESUME, "model.history", model=StateInAList),
    "a dict": Fault(RESUME, "model.statistics", model=StateInADict),
    "a closure": Fault(RESUME, "model.scale", model=StateInAClosure),
    "an iterator": Fault(RESUME, "model.counter", model=StateInAnIterator),
    "a private generator": Fault(RESUME, "model.generator", model=PrivateGenerator),
    "an unseeded generator": Fault("started again", "model.generator", model=UnseededGenerator),
    "state that matters later": Fault(RESUME, "model.seen", model=StateThatMattersLater),
    "an eval() with a side effect": Fault(EVALUATIONS, "model.switches", model=EvalWithASideEffect),
    "a task's queue": Fault(RESUME, "task.queue", task=TaskWithAQueue),
    "a task's generator": Fault(RESUME, "task.noise", task=TaskWithAGenerator),
}
"""The faults of a model or a task that a resume meets."""

FAULTS = {
    **LOST_STATE,
    "a summed loss": Fault(MICRO_BATCHES, "no mean", task=SummedLoss),
    "a summed loss under dropout": Fault(MICRO_BATCHES, "no mean", _with_dropout, SummedLoss),
    "the root of a mean": Fault(MICRO_BATCHES, "no mean", task=RootOfTheMean),
    "a hook with no state_dict": Fault(RESUME, "hooks.mine.updates", hook=HookWithNoStateDict),
    "a hook that leaves eval mode on": Fault(
        EVALUATIONS, "left in eval mode", _with_dropout, hook=HookThatLeavesEvalMode
    ),
    "a reporter that trains": Fault(EVALUATIONS, "hooks.mine does more", hook=ReporterThatTrains),
}
