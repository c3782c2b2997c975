"""Score the test set, once, with the weights that a finished run has chosen."""

from __future__ import annotations

import logging
from typing import NamedTuple

from harness.engine.task import set_engine_step
from harness.errors import InputError
from harness.hooks import EarlyStop
from harness.run.starting_point import distribute_state
from harness.run.training import Training
from harness.store import checkpoint, migrate
from harness.store.folder import RunFolder
from harness.store.frozen_weights import FrozenWeights
from harness.store.schema import Checkpoint

log = logging.getLogger(__name__)


class TestScore(NamedTuple):
    """The metrics of the test set, and the step of the weights that they describe."""

    metrics: dict[str, float]
    step: int


def score_test_set(training: Training, folder: RunFolder) -> TestScore:
    """Score the last weights or, under early stopping, the best ones. Every rank must call this.

    Early stopping trains past the best weights on purpose, only to see that they are the best.
    """
    engine = training.engine
    best = engine.evaluations.best
    has_early_stop = any(isinstance(hook, EarlyStop) for hook in engine.hooks.values())
    chooses_the_best = has_early_stop or engine.evaluations.stopped_early
    if not (chooses_the_best and best and best["step"] != engine.step):
        return TestScore(engine.score("test"), engine.step)

    try:
        best_state = _read(training, folder, best["step"])
    except InputError as error:
        log.warning("%s. The test set is scored with the last weights, and not the best", error)
        return TestScore(engine.score("test"), engine.step)

    flags = engine.train_state.flags()
    try:
        _load_evaluated_weights(training, best_state)
        return TestScore(engine.score("test"), best["step"])
    finally:  # the caller of `fit` keeps the model, which must be as training left it
        _load_evaluated_weights(training, _read(training, folder, engine.step))
        engine.train_state.set_flags(flags)


def _read(training: Training, folder: RunFolder, step: int) -> Checkpoint:
    components = training.components
    file = checkpoint.Checkpoints(folder.checkpoints).path(step)
    state = distribute_state(components, lambda: (checkpoint.read(file, mapped=True), file))
    assert state is not None
    return FrozenWeights(folder.path).restore(state, training.engine.model)


def _load_evaluated_weights(training: Training, state: Checkpoint) -> None:
    engine = training.engine
    train_state = engine.train_state
    # The modes come first, since a change of mode may rewrite weights.
    train_state.set_flags(migrate.model_flags(state))
    engine.evaluated_model().load_state_dict(state.evaluated_model or state.model)
    train_state.load_task(state.task, engine.world.rank)
    set_engine_step(engine.task, state.step)
