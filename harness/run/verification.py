"""Carry the evidence for `harness.checks.resume` from one process to the next."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import Any

from harness.checks.look_ahead import can_undo_on_gradients, next_loss, next_loss_and_gradient_norm
from harness.checks.repeatability import probe_loss
from harness.checks.resume import ResumeCheck, ResumeMismatch
from harness.checks.rounding import agree, rounding_tolerance
from harness.engine.feed import Update
from harness.errors import describe_error
from harness.run.training import Training
from harness.run.traits import corrections_since
from harness.store import expected_losses
from harness.store.expected_losses import ExpectedLosses, conditions_of
from harness.store.folder import RunFolder
from harness.store.schema import Checkpoint, Result
from harness.system.shell import harness_command, short_path

log = logging.getLogger(__name__)

_WHAT_CHANGED = {
    "device": "the device was {old} and is now {new}",
    "ranks": "the number of ranks was {old} and is now {new}",
    "torch": "torch was {old} and is now {new}",
    "micro_batch_size": "the micro-batches have another size",
}


class Verification:
    """Tells a run's `ResumeCheck` what to expect, and leaves the next process what it needs."""

    def __init__(self, training: Training, check: ResumeCheck, folder: RunFolder) -> None:
        self._training = training
        self._engine = training.engine
        self._check = check
        self._folder = folder

    def expect_to_continue(self, state: Checkpoint, now: Result) -> None:
        """Prepare the check of a resume from `state`. `now` is this process's result so far.

        Call it before result.json and steps.csv are written again, which holds the evidence.
        """
        world = self._engine.world
        if not self._engine.task.engine_findings.repeatable:
            log.warning("this run's losses don't repeat, so it won't end as a straight run would")
            return
        if corrections_since(state, self._training):  # the user has been told what differs
            return
        expected = world.run_on_rank0(lambda: self._keep_expected_losses(state.step))
        if expected:
            changed = _changed_conditions(expected.conditions, conditions_of(now))
            self._check.expect_losses(expected, changed, self._advice(), self.forget)

    def record_next_loss(self, read_update: Callable[[], Update], now: Result) -> None:
        """Compute the next update's loss, as a run pauses, for its resume to be held to."""
        engine = self._engine
        if not engine.task.engine_findings.repeatable or engine.step in self._check.expected:
            return  # in the second case the file has an earlier process's loss, which must stay
        norm = None
        try:
            micro_batches = read_update().micro_batches
            if self._should_compute_gradient():
                loss, norm = next_loss_and_gradient_norm(engine, micro_batches)
            else:
                loss = next_loss(engine, micro_batches)
        except Exception as error:
            if engine.world.size > 1:  # the other ranks may be waiting for this one
                raise
            log.warning(
                "update %s failed when it was tried ahead, so a resume can't be checked: %s",
                f"{engine.step:,}",
                describe_error(error),
            )
            return
        expected = ExpectedLosses({engine.step: loss}, conditions_of(now), norm)
        engine.world.run_on_rank0(lambda: expected.write(self._folder))

    def forget(self) -> None:
        """Remove the stored losses, once they have been met or the run is over."""
        if self._engine.world.rank == 0:
            expected_losses.remove_expected_losses(self._folder)

    def final_probe_loss(self, earlier: Result, now: Result) -> float | None:
        """Return a finished run's loss on a few examples, and refuse if it had another before.

        `fit` hands back a finished run's result without training, so nothing else would show
        that the script's code has changed.
        """
        training = self._training
        engine = self._engine
        if earlier.over and earlier.probe_loss is None:
            return None
        is_repeatable = engine.task.engine_findings.repeatable
        if not is_repeatable or engine.world.any(training.unsaved_state.would_lose_any()):
            return earlier.probe_loss if earlier.over else None

        loss = probe_loss(engine.train_state, training.components.samples, engine.trainer)
        loss = engine.world.gather(loss)[0]
        if not earlier.over or earlier.probe_loss is None or loss is None:
            return loss
        if _changed_conditions(conditions_of(earlier), conditions_of(now)):
            return None
        tolerance = rounding_tolerance(engine.train_state, engine.trainer)
        if not agree(loss, earlier.probe_loss, tolerance):
            raise ResumeMismatch(
                "model or task",
                f"has changed since the run in {short_path(self._folder.path)} finished: with its "
                f"weights, a few examples had a loss of {earlier.probe_loss:.6g}, and now have "
                f"{loss:.6g}. Use another folder for a new run",
            )
        return earlier.probe_loss

    def _should_compute_gradient(self) -> bool:
        """Return whether any rank has unsaved state, and all can undo a look at the gradient."""
        world = self._engine.world
        unsaved = self._training.unsaved_state
        in_hooks = unsaved.in_hooks_without_state_dict(unsaved.changed())
        if not world.any(bool(in_hooks) or unsaved.would_lose_any()):
            return False
        return not world.any(not can_undo_on_gradients(self._engine))

    def _keep_expected_losses(self, step: int) -> ExpectedLosses | None:
        expected = expected_losses.find_expected_losses(self._folder, step)
        if expected:
            expected.write(self._folder)
        return expected

    def _advice(self) -> str:
        where = short_path(self._folder.path)
        if self._training.components.plan.objects:  # only its script can build a run of `fit`
            return f"To go on anyway, remove {where}/{expected_losses.FILE_NAME}"
        return f"To go on anyway, in a new folder:\n  {harness_command('branch', where)}"


def _changed_conditions(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """Return why two processes need not give the same losses, or nothing if they must."""
    for key, sentence in _WHAT_CHANGED.items():
        if old.get(key) is None:
            return "the device and the ranks that it had are not on record"
        if old[key] != new[key]:
            return sentence.format(old=old[key], new=new[key])
    return ""
