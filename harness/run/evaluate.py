"""Score saved weights on the run's data or on other data, or a model that has no run."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence

from harness.checks.trial import as_model_error
from harness.config.app import App
from harness.config.overrides import key_of
from harness.config.plan import Plan
from harness.engine.feed import validation_sets
from harness.engine.task import set_engine_step
from harness.errors import InputError, join_names
from harness.run.components import Components, build_components
from harness.run.data import history_of_run, history_of_weights
from harness.run.normalisation import SCALE_MISMATCH, has_scale_mismatch, keep_normalisation
from harness.run.record import findings_for, is_other_task
from harness.run.saved import SavedCheckpoint
from harness.store.changes import MAY_CHANGE, When, may_change
from harness.store.schema import Checkpoint
from harness.store.secrets import unresolved_keys
from harness.system.process import working_in

log = logging.getLogger(__name__)

_KEYS_OF_A_NEW_MODEL = ("model", "init_from", "seed", "experiment", "data.val_fraction")


def evaluate(app: App, saved: SavedCheckpoint, overrides: Sequence[str]) -> dict[str, float]:
    """Return a checkpoint's metrics on every validation set, and on any test set."""
    saved.require_trust()
    state = saved.checkpoint
    secrets = unresolved_keys(state.config)
    _refuse_ineffective_keys([key for key in map(key_of, overrides) if key not in secrets])
    config = app.amend(state.config, overrides)
    keep_normalisation(config["data"], state.data)
    plan = Plan(config)
    with (
        working_in(saved.folder.launch().cwd),
        build_components(
            plan,
            base_folder=saved.base_folder,
            trained_on=state.data,
            load_weights=saved.load_into,
            recorded=findings_for(state, config),
            history=history_of_weights(state, plan, "evaluate", saved.folder),
        ) as components,
    ):
        return _score(components, state)


def evaluate_untrained(app: App, overrides: Sequence[str]) -> dict[str, float]:
    """Return the metrics of the model that the overrides describe, before any training.

    It is scored on the rows that a run with the same overrides would validate and test on.
    """
    keys = [key_of(override) for override in overrides]
    _refuse_ineffective_keys([key for key in keys if not key.startswith(_KEYS_OF_A_NEW_MODEL)])
    plan = app.job(app.compose(overrides)).plan()
    with build_components(plan, history=history_of_run(None, plan)) as components:
        pretrained = components.pretrained
        if pretrained and pretrained.untrained_weights and not plan.origin:
            names = join_names(pretrained.untrained_weights)
            cause = f"has no trained {names} for this data, so its scores would be chance"
            raise InputError("model.name", cause)
        return _score_splits(components)


def _score(components: Components, state: Checkpoint) -> dict[str, float]:
    config = components.plan.config
    info = components.info
    if info.has_other_classes(state.data):
        raise InputError("data", "its classes are not the ones that the model was trained on")
    if has_scale_mismatch(config["data"], state.data, info):
        log.warning("data.mean: %s", SCALE_MISMATCH)

    train_state = components.train_state
    set_engine_step(train_state.task, state.step)
    if not is_other_task(state.config, config):
        train_state.load_task(state.task)
    return _score_splits(components)


def _score_splits(components: Components) -> dict[str, float]:
    splits = validation_sets(components.feed)
    if components.info.has_test:
        splits.append("test")
    if not splits:
        raise InputError("data.val", "is required, since the run has no set to score")
    metrics: dict[str, float] = {}
    for split in splits:
        with as_model_error():
            metrics.update(components.evaluator.score_split(components.train_state.model, split))
    return metrics


def _refuse_ineffective_keys(keys: Collection[str]) -> None:
    for key in keys:
        if may_change(key, When.EVALUATE):
            continue
        if key.startswith("data."):
            raise InputError(key, "has no effect on an evaluation: it is for training alone")
        effective = [name for name, when in MAY_CHANGE.items() if when & When.EVALUATE]
        shown = ", ".join(name for name in effective if not name.startswith("data."))
        raise InputError(key, f"has no effect on an evaluation. These do: {shown}")
    if "data.val_fraction" in keys and not ("data" in keys or "data.path" in keys):
        raise InputError("data.val_fraction", "would score examples that the model was trained on")
