"""What this version computes differently for a run that was saved in format 1."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

from harness.engine.feed import BatchSplit
from harness.engine.losses import count_of
from harness.engine.modes import switches_itself
from harness.errors import join_names
from harness.hooks import WeightAverage
from harness.optim import Muon
from harness.run.components import Components
from harness.schedules.rates_file import read_rates
from harness.store.schema import State
from harness.store.settings import flatten
from harness.tasks import NextToken

_LOOKED_AT = 256


def corrections(parts: Components, state: State) -> Iterator[str]:
    """A sentence on each fault of format 1 that this run met."""
    if state.flags is not None:
        return
    task, model = parts.task, parts.model
    if formerly := parts.formerly(state):
        yield formerly[1]
    with closing(parts.feed.evaluate("val", BatchSplit(micro_batch_size=1))) as examples:
        counts = {float(count_of(task, batch) or 0) for batch, _ in islice(examples, _LOOKED_AT)}
    if len(counts) > 1:
        yield (
            "micro-batches, ranks and validation batches were weighted by their examples, and now "
            "are by their targets. Earlier validation figures, and so the best, are not comparable"
        )
    if isinstance(task, NextToken) and task.shifts_labels:
        yield "the model was trained to copy its input, and now the labels are shifted. Start anew"
    if parts.kept_in_eval:
        yield f"{join_names(parts.kept_in_eval)} trained in train mode, and now stay in eval mode"
    if own := [name or "the model" for name, m in model.named_modules() if switches_itself(m)]:
        yield (
            f"the own train() of {join_names(own)} was not called after evaluations, and now is. If "
            "their eval() merges weights, the saved ones are wrong: start anew"
        )
    if parts.train_state.task_state():
        yield "the task's state was not saved, so it starts afresh. Its parameters now train"
    trained = {place for group in state.groups for place in group}
    named = enumerate(model.named_parameters())
    if frozen := [name for i, (name, p) in named if i in trained and not p.requires_grad]:
        yield f"what was frozen was not saved. These are, as when the run began: {join_names(frozen)}"
    optimizer = parts.groups.optimizer
    if isinstance(optimizer, Muon) and (misplaced := optimizer.misplaced()):
        yield f"{join_names(misplaced)} stay with Muon, where a new run gives them to AdamW"
    settings = dict(flatten(parts.plan.config["scheduler"], "scheduler"))
    for key in parts.plan.files():
        by_epoch = str(settings.get(key.removesuffix("file") + "interval")).lower() == "epoch"
        if (rates := read_rates(Path(settings[key]), by_epoch)).places is not None:
            yield (
                f"{key} was read as a row an interval, and now its {rates.counter} column "
                "places the rows"
            )
    saved, now = state.hooks["scheduler"]["plateau"], parts.scheduler.plateau
    if saved and now and saved["watching"] != str(now.watched):
        yield f"plateau watched {saved['watching']}, and now watches {now.watched}"
    if saved and now and (saved["best"] or 0) < 0:
        yield "plateau took a flat, negative metric for an improving one, and now cuts the rate"
    is_averaged = any(isinstance(hook, WeightAverage) for hook in parts.hooks.values())
    if is_averaged and any(p.element_size() < 4 for p in model.parameters()):
        yield "half-precision weights were averaged in half precision, and now are in float32"
