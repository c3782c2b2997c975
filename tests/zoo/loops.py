"""A case trained by the harness, and by a plain loop. Run as a module, it trains as a rank."""

import math
import sys
from itertools import count, islice
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import default_collate

import harness
import harness.run.lifecycle
from harness.data import Datasets
from harness.engine.randomness import reseed
from harness.schedules import Linear
from tests.zoo.cases import BATCH, CASES, EXAMPLES, UPDATES, Case, Event, Sharp, cross_entropy


def fit_arguments(case, hooks=None, task=None, **trainer):
    """Return a case as `harness.fit` takes it. Other keywords go to the `Trainer`."""
    settings = {"duration": UPDATES, "eval_every": None, "device": "cpu"} | trainer
    return {
        "model": case.model,
        "optimizer": case.optimizer([*case.model.parameters(), *case.extra]),
        "schedule": Linear(),
        "data": Datasets(train=case.data, val=case.data, batch_size=BATCH),
        "task": task or case.task,
        "trainer": harness.Trainer(**settings),
        "hooks": {"tensorboard": None, "event": case.event and Event(case.event), **(hooks or {})},
    }


def by_harness(name, folder, hooks=None, task=None, **trainer):
    """Train a case with `harness.fit`, and return it."""
    case = CASES[name]()
    harness.fit(**fit_arguments(case, hooks, task, **trainer), folder=folder)
    return case


class PlainRun(NamedTuple):
    """What the plain loop made of a case."""

    case: Case
    weights: dict
    losses: list
    validation_loss: float
    """On all the data at once."""


def by_hand(name, micro_batch_size=None):
    """Train a case in a plain loop. Only the examples' order and the seeds are the harness's."""
    case = CASES[name]()
    model = case.model
    case.prepare(model)
    optimizer = case.optimizer([*model.parameters(), *case.extra])
    losses = []
    for step, rows in enumerate(islice(_batches(), UPDATES)):
        reseed(0, step, 0)
        if case.event:
            case.event(model, optimizer, step)
        for group in optimizer.param_groups:
            peak = group.setdefault("peak", group["lr"])
            group["lr"] = peak * (1 - step / UPDATES)
        losses.append(_update(case, optimizer, step, rows, micro_batch_size))
    weights = {key: value.clone() for key, value in model.state_dict().items()}
    with torch.no_grad():
        validation_loss = case.loss(model.eval(), default_collate(case.data), None).item()
    return PlainRun(case, weights, losses, validation_loss)


def _batches():
    """Yield the rows of each batch, epoch after epoch."""
    for epoch in count():
        order = np.random.default_rng([0, epoch, 0]).permutation(EXAMPLES)
        for start in range(0, EXAMPLES, BATCH):
            yield order[start : start + BATCH]


def _update(case, optimizer, step, rows, micro_batch_size):
    """Take one optimizer step, and return the loss from before it."""
    micro_batches = [rows]
    if case.cut and micro_batch_size:
        micro_batches = np.array_split(rows, math.ceil(len(rows) / micro_batch_size))
    losses = []

    def closure():
        optimizer.zero_grad()
        total = 0
        for micro_batch in micro_batches:
            batch = default_collate([case.data[row] for row in micro_batch])
            loss = case.loss(case.model, batch, step) * len(micro_batch) / len(rows)
            loss.backward()
            total += loss.item()
        losses.append(total)
        return total

    if isinstance(optimizer, Sharp):  # it expects a first gradient to be there
        closure()
    optimizer.step(closure)
    return losses[0]


class Normalising(harness.Task):
    """Has state that differs from rank to rank."""

    average = 1.0

    def loss(self, model, batch):
        loss = cross_entropy(model, batch, None)
        self.average = (self.average + loss.item()) / 2
        return loss / self.average


def _train_as_a_rank(names):
    harness.run.lifecycle.draw_curves = lambda *arguments: None
    torch.distributed.init_process_group("gloo")
    for name in names:
        by_harness(name, f"{name}/whole")
        by_harness(name, f"{name}/cut", micro_batch_size=2)
        by_harness(name, f"{name}/paused", micro_batch_size=2, eval_every=1, stop_at=5)
        by_harness(name, f"{name}/paused", micro_batch_size=2, eval_every=1)
    by_harness("wrapped", "by_rank/straight", task=Normalising())
    by_harness("wrapped", "by_rank/paused", task=Normalising(), stop_at=5)
    by_harness("wrapped", "by_rank/paused", task=Normalising())
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _train_as_a_rank(sys.argv[1:])
