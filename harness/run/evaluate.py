"""Score saved weights, on the run's data or on other data."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import closing

from harness.config.app import App
from harness.config.overrides import key_of
from harness.config.plan import Plan
from harness.engine.evaluate import score
from harness.engine.feed import BatchSplit, validation_sets
from harness.engine.randomness import reseed
from harness.errors import InputError
from harness.run.components import build_components
from harness.run.normalisation import UNLIKE, is_unlike, keep_normalisation
from harness.run.preflight import blamed_on_the_model
from harness.run.saved import SavedCheckpoint
from harness.store.changes import MAY_CHANGE, When, may_change
from harness.system.process import working_in

log = logging.getLogger(__name__)


def evaluate(app: App, saved: SavedCheckpoint, overrides: Sequence[str]) -> dict[str, float]:
    _check(set(map(key_of, overrides)))
    config, trained_on = app.amend(saved.checkpoint.config, overrides), saved.checkpoint.data
    keep_normalisation(config["data"], trained_on)
    plan, metrics = Plan(config), dict[str, float]()
    with (
        working_in(saved.folder.launch().cwd),
        build_components(
            plan, trained_on=trained_on, kept=saved.base.path, weights=saved.load_into
        ) as parts,
    ):
        info, world = parts.feed.info, parts.world
        if info.has_other_classes(trained_on):
            raise InputError("data", "its classes are not the ones that the model was trained on")
        if is_unlike(config["data"], trained_on, info):
            log.warning("data.mean: %s", UNLIKE)
        parts.train_state.set_step(saved.checkpoint.step)
        if config["task"] == saved.checkpoint.config["task"]:
            parts.train_state.load_task_state(saved.checkpoint.task)
        batch_split = BatchSplit(world.rank, world.size, plan.trainer.micro_batch_size)
        for split in [*validation_sets(parts.feed), *["test"] * info.has_test]:
            reseed(plan.seed, split, device=world.device)
            with blamed_on_the_model(), closing(parts.feed.evaluate(split, batch_split)) as batches:
                means = score(parts.train_state, parts.model, batches, plan.trainer, world)
            metrics |= {f"{split}_{name}": value for name, value in means.items()}
    return metrics


def _check(keys: set[str]) -> None:
    for key in keys:
        if key.startswith("data.") and not may_change(key, When.EVALUATE):
            raise InputError(key, "has no effect on an evaluation: it is for training alone")
        if not may_change(key, When.EVALUATE):
            known = (k for k, when in MAY_CHANGE.items() if when & When.EVALUATE)
            listed = ", ".join(k for k in known if not k.startswith("data."))
            raise InputError(key, f"has no effect on an evaluation. These do: {listed}")
    if "data.val_fraction" in keys and not {"data", "data.path"} & keys:
        raise InputError("data.val_fraction", "would score examples that the model was trained on")
