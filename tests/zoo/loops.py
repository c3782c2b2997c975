"""A case trained by the harness, and by a plain loop. Run as a module, it trains under torchrun."""

import sys

import numpy as np
import torch
from torch.utils.data import default_collate

import harness
from harness.data import Datasets
from harness.engine.randomness import reseed
from harness.schedules import Linear
from tests.zoo.cases import BATCH, CASES, EXAMPLES, UPDATES, Event, Sharp, cross_entropy


def by_harness(name, folder, hooks=None, task=None, **trainer):
    case = CASES[name]()
    harness.fit(
        model=case.model,
        optimizer=case.optimizer([*case.model.parameters(), *case.extra]),
        schedule=Linear(),
        data=Datasets(train=case.data, val=case.data, batch_size=BATCH),
        task=task or case.task,
        trainer=harness.Trainer(
            **{"duration": UPDATES, "eval_every": None, "device": "cpu"} | trainer
        ),
        folder=folder,
        hooks={"tensorboard": None, "event": case.event and Event(case.event), **(hooks or {})},
    )
    return case


def by_hand(name, pieces=lambda size: 1):
    """The case after training, each update's loss, and the loss on all its data at once.

    Only the order of the examples and the seeds are the harness's.
    """
    case, losses = CASES[name](), []
    model = case.model
    case.prepare(model)
    optimizer = case.optimizer([*model.parameters(), *case.extra])
    orders = (
        np.random.default_rng([0, epoch, 0]).permutation(EXAMPLES) for epoch in range(UPDATES)
    )
    batches = [order[i : i + BATCH] for order in orders for i in range(0, EXAMPLES, BATCH)]
    for step, rows in enumerate(batches[:UPDATES]):
        reseed(0, step, 0)
        if case.event:
            case.event(model, optimizer, step)
        for group in optimizer.param_groups:
            group["lr"] = group.setdefault("peak", group["lr"]) * (1 - step / UPDATES)
        seen = []

        def closure(step=step, rows=rows, seen=seen):
            optimizer.zero_grad()
            total = 0
            for own in np.array_split(rows, pieces(len(rows)) if case.cut else 1):
                batch = default_collate([case.data[row] for row in own])
                loss = case.loss(model, batch, step) * len(own) / len(rows)
                loss.backward()
                total += loss.item()
            seen.append(total)
            return total

        if isinstance(optimizer, Sharp):
            closure()
        optimizer.step(closure)
        losses.append(seen[0])
    weights = {key: value.clone() for key, value in model.state_dict().items()}
    with torch.no_grad():
        return (
            case,
            weights,
            losses,
            case.loss(model.eval(), default_collate(case.data), None).item(),
        )


class Normalising(harness.Task):
    """Its state differs from rank to rank."""

    average = 1.0

    def loss(self, model, batch):
        loss = cross_entropy(model, batch, None)
        self.average = (self.average + loss.item()) / 2
        return loss / self.average


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    for name in sys.argv[1:]:
        by_harness(name, f"{name}/whole")
        by_harness(name, f"{name}/cut", micro_batch_size=2)
        by_harness(name, f"{name}/paused", micro_batch_size=2, eval_every=1, stop_at=5)
        by_harness(name, f"{name}/paused", micro_batch_size=2, eval_every=1)
    for folder, stops in (("by_rank/straight", [None]), ("by_rank/paused", [5, None])):
        for stop_at in stops:
            by_harness("wrapped", folder, task=Normalising(), stop_at=stop_at)
    torch.distributed.destroy_process_group()
