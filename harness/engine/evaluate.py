"""Score a model on a whole split, each example once."""

from __future__ import annotations

import math
from collections import defaultdict
from contextlib import closing
from itertools import islice

import torch
from torch import Tensor, nn

from harness.engine.protocols import Feed, Portion, Task
from harness.engine.trainer import Trainer
from harness.engine.update import autocast
from harness.engine.world import World


def score(
    model: nn.Module,
    task: Task,
    feed: Feed,
    split: str,
    trainer: Trainer,
    world: World,
    batches: int | None = None,
) -> dict[str, float]:
    """The task's metrics, named `<split>_<metric>`, and the same on every rank."""
    modes = [(module, module.training) for module in model.modules()]
    world.match_first(model)
    model.eval()
    sums: defaultdict[str, list[Tensor]] = defaultdict(list)
    count = 0
    portion = Portion(world.rank, world.size, trainer.micro_batch_size)
    with (
        torch.no_grad(),
        autocast(trainer, world.device),
        closing(feed.evaluate(split, portion)) as own,
    ):
        for batch, size in islice(own, batches):
            count += size
            for name, value in task.metrics(model, batch).items():
                sums[name].append(value.float().sum() if value.ndim else value.float() * size)
    for module, training in modes:
        module.training = training
    ranks = world.gather((count, {n: torch.stack(v).tolist() for n, v in sums.items()}))
    total = sum(size for size, _ in ranks)
    means = {
        name: sum(value for _, own in ranks for value in own.get(name, ())) / total
        for name in ranks[0][1]
    }
    return {f"{split}_{name}": value for name, value in task.summarize(means).items()}


def all_finite(model: nn.Module) -> bool:
    """Whether no weight is NaN or infinite."""
    largest = nn.utils.get_total_norm(
        [p.detach() for p in model.parameters() if p.numel()], math.inf
    )
    return math.isfinite(largest)
