"""A case trained by the harness, and by a plain loop. Run as a module, it trains as a rank."""

import math
from functools import partial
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
from tests.zoo.cases import BATCH, CASES, UPDATES, Case, Event, Sharp, cross_entropy


def _with_whole_batches():
    case = CASES["a_model_left_in_eval_mode"]()
    del case.data[2 * BATCH :]  # the last batch would leave a rank's batch norm one example
    return case


ON_TWO_RANKS = CASES | {"a_model_left_in_eval_mode": _with_whole_batches}

ALSO_UNPAUSED = (
    "peft_lora",
    "loralib_layer",
    "dropout",
    "a_task_with_parameters",
    "a_task_that_drifts",
    "a_group_added_by_a_hook",
    "spectral_norm",
    "lazy",
    "half_precision",
    "a_closure",
)
"""The cases whose paused run on two ranks is also held to the bits of a straight one."""


def micro_batch_size_on_two_ranks(name):
    """Return a size that cuts a rank's three examples unevenly, unless batch norm forbids it."""
    return 3 if name == "a_model_left_in_eval_mode" else 2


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


def by_harness(name, folder, hooks=None, task=None, cases=CASES, **trainer):
    """Train a case with `harness.fit`, and return it."""
    case = cases[name]()
    harness.fit(**fit_arguments(case, hooks, task, **trainer), folder=folder)
    return case


class PlainRun(NamedTuple):
    """What the plain loop made of a case."""

    case: Case
    weights: dict
    losses: list
    validation_loss: float
    """On all the data at once."""


def by_hand(name, micro_batch_size=None, cases=CASES):
    """Train a case in a plain loop. Only the examples' order and the seeds are the harness's."""
    case = cases[name]()
    model = case.model
    case.prepare(model)
    optimizer = case.optimizer([*model.parameters(), *case.extra])
    losses = []
    for step, rows in enumerate(islice(_batches(len(case.data)), UPDATES)):
        reseed(0, step, 0)
        if case.event:
            case.event(model, optimizer, step)
        _set_rates(optimizer, step)
        losses.append(_update(case, optimizer, step, rows, micro_batch_size))
    return _finish(case, losses)


def by_hand_on_two_ranks(name, micro_batch_size=None):
    """As `by_hand`. A loss that depends on the cuts is taken by two copies, on half a batch each.

    Each copy has its own random numbers and task. Both start an update from the first's state.
    """
    case = ON_TWO_RANKS[name]()
    if not case.cut:
        return by_hand(name)
    other = ON_TWO_RANKS[name]()
    case.prepare(case.model)
    other.prepare(other.model)
    optimizer = case.optimizer(list(case.model.parameters()))
    losses = []
    for step, rows in enumerate(islice(_batches(len(case.data)), UPDATES)):
        other.model.load_state_dict(case.model.state_dict())
        loss = 0
        for rank, copy in enumerate([case, other]):
            reseed(0, step, rank)
            copy.model.zero_grad()
            half = np.array_split(rows, 2)[rank]
            loss += _accumulate(copy, step, half, micro_batch_size, len(rows))
        for first, second in zip(case.model.parameters(), other.model.parameters(), strict=True):
            first.grad += second.grad
        _set_rates(optimizer, step)
        optimizer.step()
        losses.append(loss)
    return _finish(case, losses)


def _finish(case, losses):
    model = case.model
    weights = {key: value.clone() for key, value in model.state_dict().items()}
    with torch.no_grad():
        validation_loss = case.loss(model.eval(), default_collate(case.data), None).item()
    return PlainRun(case, weights, losses, validation_loss)


def _set_rates(optimizer, step):
    for group in optimizer.param_groups:
        peak = group.setdefault("peak", group["lr"])
        group["lr"] = peak * (1 - step / UPDATES)


def _batches(examples):
    """Yield the rows of each batch, epoch after epoch."""
    for epoch in count():
        order = np.random.default_rng([0, epoch, 0]).permutation(examples)
        for start in range(0, examples, BATCH):
            yield order[start : start + BATCH]


def _accumulate(case, step, rows, micro_batch_size, batch_size):
    """Add these rows' part of a batch's gradient to `.grad`, and return their part of its loss."""
    micro_batches = [rows]
    if case.cut and micro_batch_size:
        micro_batches = np.array_split(rows, math.ceil(len(rows) / micro_batch_size))
    total = 0
    for micro_batch in micro_batches:
        batch = default_collate([case.data[row] for row in micro_batch])
        loss = case.loss(case.model, batch, step) * len(micro_batch) / batch_size
        loss.backward()
        total += loss.item()
    return total


def _update(case, optimizer, step, rows, micro_batch_size):
    """Take one optimizer step, and return the loss from before it."""
    losses = []

    def closure():
        optimizer.zero_grad()
        losses.append(_accumulate(case, step, rows, micro_batch_size, len(rows)))
        return losses[-1]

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


def _train_as_a_rank():
    harness.run.lifecycle.draw_curves = lambda *arguments: None
    torch.distributed.init_process_group("gloo")
    for name in ON_TWO_RANKS:
        train = partial(by_harness, name, cases=ON_TWO_RANKS)
        micro_batch_size = micro_batch_size_on_two_ranks(name)
        train(f"{name}/whole")
        if name in ALSO_UNPAUSED:
            train(f"{name}/cut", micro_batch_size=micro_batch_size)
        train(f"{name}/paused", micro_batch_size=micro_batch_size, eval_every=1, stop_at=5)
        train(f"{name}/paused", micro_batch_size=micro_batch_size, eval_every=1)
    by_harness("wrapped", "by_rank/straight", task=Normalising())
    by_harness("wrapped", "by_rank/paused", task=Normalising(), stop_at=5)
    by_harness("wrapped", "by_rank/paused", task=Normalising())
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _train_as_a_rank()
