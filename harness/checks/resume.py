"""Check that a resumed run goes on as the process before it would have.

That process has seen some losses past its last checkpoint: those that it logged before it was
killed, or the one that it computed as it paused. The resumed run must give them again.

State that only the backward pass reads first shows in the second loss. So a run that pauses with
state that no checkpoint holds also computes the next gradient, whose norm must come again too.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from harness.checks.gradient_hooks import GRADIENT_HOOKS_OF
from harness.checks.rounding import agree, gradient_tolerance, rounding_tolerance
from harness.checks.unsaved_state import UnsavedState, without_caches
from harness.engine.hook import BuiltIn
from harness.engine.loop import Engine
from harness.errors import FullKeyError, join_names
from harness.store.expected_losses import ExpectedLosses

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
        self._expected_norm: float | None = None
        self._norms: list[Tensor] = []
        """Those of the first update's gradients, of which the main optimizer's comes first."""
        self._changed_conditions = ""
        self._advice = ""
        self._on_passed: Callable[[], None] = lambda: None
        self._unsaved: UnsavedState | None = None
        """It is set until the first update has ended."""
        self._saved_digests: Mapping[str, str] = {}
        self._compared = 0

    def expect_attributes(self, unsaved: UnsavedState, saved: Mapping[str, str]) -> None:
        """Have the attributes compared with a checkpoint's digests, once the hooks have started."""
        self._saved_digests = saved
        self._unsaved = unsaved

    def expect_losses(
        self,
        expected: ExpectedLosses,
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
        self.expected = dict(expected.losses)
        self._expected_norm = expected.gradient_norm
        self._changed_conditions = changed_conditions
        self._advice = advice
        self._on_passed = on_passed

    def on_step_start(self, engine: Engine) -> None:
        if self._unsaved is None:
            return
        self.lost = self._unsaved.lost_since(self._saved_digests)
        if self._expected_norm is not None:
            engine.train_step.on_gradient_norm = self._norms.append

    def on_step_end(self, engine: Engine) -> None:
        """Look for what is still lost, now that the first update could have made it again."""
        if self._unsaved is None:
            return
        engine.train_step.on_gradient_norm = None
        still_lost = [p for p in self._unsaved.lost_since(self._saved_digests) if p in self.lost]
        self._warn_of_lost_state(self._unsaved, still_lost)
        self._unsaved = None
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
        if self._norms:
            self._compare_gradient(engine, int(records[0]["step"]))
        if not self.expected:
            self._on_passed()

    def _warn_of_lost_state(self, unsaved: UnsavedState, still_lost: Sequence[str]) -> None:
        """Name what is lost, but for caches that the first update has built again as they were."""
        places = [place for place in self.lost if place.startswith(("model.", "task."))]
        places += unsaved.in_hooks_without_state_dict(self.lost)
        no_caches = without_caches(places, self._saved_digests)
        state = [place for place in places if place in no_caches or place in still_lost]
        if state:
            log.warning(
                "%s had changed, and starts again as it was built. If it must last through a "
                "resume, keep it in a buffer or a state_dict",
                join_names(state),
            )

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
        self._report_gap(gap)
        return False

    def _compare_gradient(self, engine: Engine, step: int) -> None:
        norm = float(self._norms[0])
        expected = self._expected_norm
        self._norms.clear()
        assert expected is not None
        if not agree(norm, expected, gradient_tolerance(engine.train_state, engine.trainer)):
            self._report_gap(
                f"update {step:,} has a gradient norm of {norm:.6g}, where it had "
                f"{expected:.6g} before"
            )

    def _report_gap(self, gap: str) -> None:
        """Refuse the resume, unless it runs in other conditions, which would explain the gap."""
        if self._changed_conditions:
            log.info("%s. That is to be expected, since %s", gap, self._changed_conditions)
            return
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


def _is_rounded_form(written: float, loss: float) -> bool:
    """Return whether `written` is `loss` with fewer digits, as a spreadsheet would save it."""
    if not (math.isfinite(written) and math.isfinite(loss)):
        return False
    digits = repr(written).partition("e")[0].replace(".", "").strip("-0")
    return len(digits) >= 2 and float(f"{loss:.{len(digits)}g}") == written
