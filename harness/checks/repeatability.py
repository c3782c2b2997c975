"""Find out whether a run's first batch gives the same loss twice.

Between the two tries, everything that a checkpoint holds is put back, and the global generators
are seeded alike. So a difference comes from state that a resume would lose, such as a private
random generator in the model, the task or the dataset.
"""

from __future__ import annotations

import logging
from contextlib import suppress

import torch

from harness.checks.rounding import agree, rounding_tolerance
from harness.checks.samples import Samples
from harness.checks.trial import preserve_checkpoint_state, preserve_python_state, trial
from harness.checks.unsaved_state import UnsavedState
from harness.engine.losses import named_losses
from harness.engine.precision import autocast
from harness.engine.randomness import preserve_generators, reseed
from harness.engine.train_state import TrainState
from harness.engine.trainer import Trainer
from harness.engine.world import World
from harness.errors import join_names

log = logging.getLogger(__name__)


def probe_loss(state: TrainState, samples: Samples, trainer: Trainer) -> float | None:
    """Return the training loss on the first few examples, and leave no trace.

    It is None if the loss can't be computed on so few.
    """
    with preserve_generators(state.device), preserve_python_state(state):
        return _first_batch_loss(state, samples, trainer)


def find_counters(state: TrainState, samples: Samples, trainer: Trainer) -> None:
    """Tell the model's counters from the numbers that describe a cache, so that they are saved.

    A second pass over the same batch finds every cache built, and still moves a counter.
    """
    if not state.model_attributes.could_count():
        return
    sample = samples.first()
    with (
        suppress(Exception),  # training itself will report it, if it fails on a real batch too
        preserve_generators(state.device),
        trial(state, train_mode=True),
        autocast(trainer, state.device),
    ):
        state.task.loss(state.model, sample.batch)
        with state.model_attributes.noting_counters():
            state.task.loss(state.model, sample.batch)


def check_repeatable(state: TrainState, samples: Samples, trainer: Trainer, world: World) -> bool:
    """Return whether the first batch gives the same loss twice, and warn if it does not."""
    unsaved = UnsavedState(state, hooks={})
    with preserve_generators(state.device), preserve_python_state(state):
        first = _first_batch_loss(state, samples, trainer)
        second = _first_batch_loss(state, samples, trainer)
        suspects = list(unsaved.changed())

    is_known = first is not None and second is not None
    tolerance = rounding_tolerance(state, trainer)
    differs = first is not None and second is not None and not agree(first, second, tolerance)
    if is_known and differs:
        cause = "a generator of its own in the dataset, or a global variable"
        if suspects:
            cause = join_names(suspects)
        log.warning(
            "the first batch gave a loss of %.6g and then %.6g, so this run can't be resumed "
            "exactly. The likely cause is state that no checkpoint holds: %s. Use the global "
            "random generators, and keep state in a buffer or a state_dict",
            first,
            second,
            cause,
        )
    return not world.any(differs)


def _first_batch_loss(state: TrainState, samples: Samples, trainer: Trainer) -> float | None:
    """The examples are read anew each time, since the dataset may be what is random."""
    for with_gradients in (False, True):  # they take memory, but a gradient penalty needs them
        sample = samples.first(with_gradients)
        try:
            with (
                preserve_checkpoint_state(state, train_mode=True),
                torch.set_grad_enabled(with_gradients),
                autocast(trainer, state.device),
            ):
                reseed("first batch", device=state.device)
                losses = named_losses(state.task.loss(state.model, sample.batch))
                return float(losses["loss"].detach())
        except Exception:  # training itself will report it, if it fails on a real batch too
            continue
    return None
