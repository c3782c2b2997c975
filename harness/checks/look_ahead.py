"""Compute the beginning of a paused run's next update, for its resume to be held to."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from harness.checks.ownership import is_users
from harness.checks.python_state import fits_in_a_snapshot
from harness.checks.trial import preserve_checkpoint_state, preserve_python_state
from harness.engine.feed import MicroBatch
from harness.engine.loop import Engine
from harness.engine.randomness import preserve_generators, reseed


def next_loss(engine: Engine, micro_batches: Sequence[MicroBatch]) -> float:
    """Return the loss that the next update will have, without making that update."""
    with _pretend_to_start_update(engine):
        return engine.train_step.measure_loss(micro_batches)


def next_loss_and_gradient_norm(
    engine: Engine, micro_batches: Sequence[MicroBatch]
) -> tuple[float, float | None]:
    """Return that loss, and the norm of its gradient, which is None if a hook skips the update."""
    with _pretend_to_start_update(engine):
        return engine.train_step.measure_loss_and_gradient_norm(micro_batches, engine.record)


def can_undo_on_gradients(engine: Engine) -> bool:
    """Return whether the user's hooks can be put back as they were after `on_gradients`.

    That matters to a script that calls `fit` again with the same objects.
    """
    hooks = [engine.hooks[name] for name in engine.listeners["on_gradients"]]
    return all(
        fits_in_a_snapshot(hook) for hook in hooks if is_users(hook) and not hook.reports_only
    )


@contextmanager
def _pretend_to_start_update(engine: Engine) -> Iterator[None]:
    """Tell the hooks that train that an update starts, since they may change the model for it.

    All that they and the passes inside do is undone afterwards.
    """
    state = engine.train_state
    hooks = {name: hook for name, hook in engine.hooks.items() if not hook.reports_only}
    listeners = {}
    for event, methods in engine.listeners.items():
        listeners[event] = {name: method for name, method in methods.items() if name in hooks}

    with ExitStack() as undo:
        undo.enter_context(preserve_generators(state.device))
        also_preserved = [*hooks.values(), engine.evaluations, engine.optimizer.param_groups]
        undo.enter_context(preserve_python_state(state, *also_preserved))
        undo.enter_context(preserve_checkpoint_state(state, train_mode=True))
        undo.enter_context(torch.enable_grad())
        undo.callback(setattr, engine, "record", engine.record)
        undo.callback(setattr, engine, "listeners", engine.listeners)

        engine.listeners = listeners
        reseed(engine.seed, engine.step, engine.world.rank, device=state.device)
        engine.record = {"step": engine.step, "epoch": engine.clock.epoch(engine.step)}
        if engine.clock.starts_epoch(engine.step):
            engine.emit("on_epoch_start")
        engine.emit("on_step_start")
        yield
