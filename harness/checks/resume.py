"""Check that a resumed run goes on as the process before it would have.

That process has seen some losses past its last checkpoint: those that it logged before it was
killed, or the one that it computed as it paused. The resumed run must give them again.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

import torch

from harness.checks.gradient_hooks import GRADIENT_HOOKS_OF, count_gradient_hooks
from harness.checks.rounding import agree, rounding_tolerance
from harness.checks.trial import preserve_checkpoint_state, preserve_python_state
from harness.checks.unsaved_state import UnsavedState, without_caches
from harness.engine.feed import MicroBatch
from harness.engine.hook import BuiltIn
from harness.engine.loop import Engine
from harness.engine.randomness import preserve_generators, reseed
from harness.errors import FullKeyError, join_names

log = logging.getLogger(__name__)

_MOST_IN_HALF_PRECISION = 3
"""Such losses are so coarse that they can stay equal while the weights drift apart."""
_MOST_PLACES_SHOWN = 8


class ResumeMismatch(FullKeyError):
    """The run in a folder would not go on as the same run."""


class ResumeCheck(BuiltIn):
    """Compares a resumed run's first losses with the expected ones, before any is logged or saved.

    It goes on for as long as they have the same bits. At the first that has not, a gap beyond
    rounding is refused. A smaller one ends the check, since training makes rounding errors grow.
    """

    shareable = True

    def __init__(self) -> None:
        self.expected: dict[int, float] = {}
        """The losses that are still to be compared, by update."""
        self.lost: list[str] = []
        """The attributes that are not as they were at the checkpoint."""
        self._lost_gradient_hooks: list[str] = []
        self._changed_conditions = ""
        self._advice = ""
        self._on_passed: Callable[[], None] = lambda: None
        self._find_lost: Callable[[], list[str]] | None = None
        self._saved_digests: Mapping[str, str] = {}
        self._compared = 0

    def expect_attributes(self, unsaved: UnsavedState, saved: Mapping[str, str]) -> None:
        """Have the attributes compared with a checkpoint's digests, once the hooks have started."""
        self._saved_digests = saved
        self._find_lost = lambda: unsaved.lost_since(saved)

    def expect_losses(
        self,
        losses: Mapping[int, float],
        changed_conditions: str,
        advice: str,
        on_passed: Callable[[], None],
    ) -> None:
        """Have the coming updates' losses compared with these.

        Args:
            changed_conditions: Why a gap would be no fault, such as another device. If there is
                such a reason, a gap is only reported.
            advice: How to go on in spite of a refusal.
            on_passed: It is called once nothing is left to compare.
        """
        self.expected = dict(losses)
        self._changed_conditions = changed_conditions
        self._advice = advice
        self._on_passed = on_passed

    def on_step_start(self, engine: Engine) -> None:
        if self._find_lost is None:
            return
        self.lost = self._find_lost()
        # A hook that has a state dict has chosen what it keeps, and may leave out a time or a file.
        declaring = tuple(f"hooks.{n}." for n, hook in engine.hooks.items() if hook.state_dict())
        state = [place for place in self.lost if not place.startswith(declaring)]
        state = [place for place in state if not place.startswith(GRADIENT_HOOKS_OF)]
        # The next loss shows a lost tensor only if losses repeat, and no gradient hook reads it.
        has_gradient_hooks = count_gradient_hooks(engine.train_state) or any(
            place.startswith(GRADIENT_HOOKS_OF) for place in self._saved_digests
        )
        if engine.task.engine_findings.repeatable and not has_gradient_hooks:
            state = without_caches(state, self._saved_digests)
        if state:
            log.warning(
                "%s had changed, and starts again as it was built. If it must last through a "
                "resume, keep it in a buffer or a state_dict",
                join_names(state),
            )

    def on_step_end(self, engine: Engine) -> None:
        """Look for lost gradient hooks, now that the first update could have registered them."""
        if self._find_lost is None:
            return
        still_lost = [place for place in self._find_lost() if place in self.lost]
        self._find_lost = None
        hooks = [place for place in still_lost if place.startswith(GRADIENT_HOOKS_OF)]
        # The checkpoint lists rank 0's hooks, which the other ranks need not have.
        self._lost_gradient_hooks = engine.world.gather(hooks)[0]

    def on_log(self, engine: Engine, records: Sequence[Mapping[str, float]]) -> None:
        if self._lost_gradient_hooks:
            self._report_lost_gradient_hooks()
        if not self.expected:
            return
        for record in records:
            step = int(record["step"])
            if step not in self.expected or not self._is_identical(engine, step, record["loss"]):
                self.expected.clear()
                break
        if not self.expected:
            self._on_passed()

    def _report_lost_gradient_hooks(self) -> None:
        """Refuse the resume if only one loss is expected: a hook would first show in the second."""
        places = join_names(self._lost_gradient_hooks, _MOST_PLACES_SHOWN)
        self._lost_gradient_hooks = []
        message = (
            f"{places} are not those that the run had when it was saved, and no checkpoint holds "
            "them. Register them in a hook's on_fit_start, which a resume calls again"
        )
        if len(self.expected) == 1:
            cause = f"may not continue the same run: {message}. {self._advice}"
            raise ResumeMismatch("resume", cause)
        log.warning("%s", message)

    def _is_identical(self, engine: Engine, step: int, loss: float) -> bool:
        """Compare one loss. Returns whether the next can be held to the same standard."""
        expected = self.expected.pop(step)
        self._compared += 1
        if loss == expected:
            is_half = engine.trainer.precision != "fp32"
            return not (is_half and self._compared >= _MOST_IN_HALF_PRECISION)

        tolerance = rounding_tolerance(engine.train_state, engine.trainer)
        if agree(loss, expected, tolerance) or _is_rounded_form(expected, loss):
            return False
        gap = f"update {step:,} has a loss of {loss:.6g}, where it had {expected:.6g} before"
        if self._changed_conditions:
            log.info("%s. That is to be expected, since %s", gap, self._changed_conditions)
            return False
        raise ResumeMismatch(
            "resume", f"would not continue the same run: {gap}. {self._cause()}. {self._advice}"
        )

    def _cause(self) -> str:
        if not self.lost:
            return (
                "No attribute is seen to differ, so the code or the data has changed, or the run "
                "has state in a global variable or in its dataset"
            )
        places = join_names(self.lost, _MOST_PLACES_SHOWN)
        return (
            f"These differ from when the checkpoint was saved: {places}. Keep such state in a "
            "buffer or a state_dict"
        )


def next_loss(engine: Engine, micro_batches: Sequence[MicroBatch]) -> float:
    """Return the loss that the next update will have, without making that update.

    The hooks that train are told that it starts, since they may change the model for it. All that
    they and the forward pass do is then undone.
    """
    state = engine.train_state
    hooks = {name: hook for name, hook in engine.hooks.items() if not hook.reports_only}
    events = ["on_epoch_start"] if engine.clock.starts_epoch(engine.step) else []
    events.append("on_step_start")

    with ExitStack() as undo:
        undo.enter_context(preserve_generators(state.device))
        also_preserved = [*hooks.values(), engine.evaluations, engine.optimizer.param_groups]
        undo.enter_context(preserve_python_state(state, *also_preserved))
        undo.enter_context(preserve_checkpoint_state(state, train_mode=True))
        undo.enter_context(torch.enable_grad())
        undo.callback(setattr, engine, "record", engine.record)

        reseed(engine.seed, engine.step, engine.world.rank, device=state.device)
        engine.record = {"step": engine.step, "epoch": engine.clock.epoch(engine.step)}
        for event in events:
            for name, listener in engine.listeners[event].items():
                if name in hooks:
                    listener(engine)
        return engine.train_step.measure_loss(micro_batches)


def _is_rounded_form(written: float, loss: float) -> bool:
    """Return whether `written` is `loss` with fewer digits, as a spreadsheet would save it."""
    if not (math.isfinite(written) and math.isfinite(loss)):
        return False
    digits = repr(written).partition("e")[0].replace(".", "").strip("-0")
    return len(digits) >= 2 and float(f"{loss:.{len(digits)}g}") == written
