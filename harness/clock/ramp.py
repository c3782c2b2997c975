"""Turn the phases of `data.batch_ramp` into a batch schedule."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from harness.clock.batches import BatchSchedule
from harness.clock.durations import UPDATES, Duration, nearest_step, parse


class FittedRamp(NamedTuple):
    """A batch ramp, fitted to a run of a known length."""

    batch_schedule: BatchSchedule
    phase_ends: list[int]
    """The update at which each phase of the ramp ends."""


def fit_ramp(
    batches: BatchSchedule,
    phases: Sequence[tuple[int, Duration]],
    *,
    final_batch_size: int,
    run_length: tuple[Fraction, str],
    branch_step: int,
) -> FittedRamp:
    """Lay `phases` of (batch size, duration) over `batches`, and `final_batch_size` after them.

    `run_length` is the run's parsed duration, and a percentage is a share of that. Take a run of
    `4ep` over 12 examples, with the phases `[(2, "25%"), (3, "1ep")]` and a final size of 6. The
    first phase is one epoch of 6 updates, and the second is one of 4, so they end at 6 and 10.

    Phases count from the start of the whole run, but the updates before `branch_step` are already
    done and stay as `batches` has them. So a phase that ends before the branch plays no part.
    """
    run_amount, run_unit = run_length
    phase_ends = []
    start = 0
    exact_end = Fraction(0)  # carried unrounded, so that errors of rounding don't add up
    for index, (batch_size, duration) in enumerate(phases):
        key = f"data.batch_ramp[{index}]"
        amount, unit = parse(key, duration)
        if unit == "%":
            amount = amount * run_amount / 100
            unit = run_unit

        with_phase = batches.with_batch(max(start, branch_step), batch_size)
        if unit == UPDATES:
            exact_end += amount
        else:
            batches.check_countable(key, unit)
            # Measured at the batch size of the phase before, so that the phases add up.
            already_read = batches.measure(unit, exact_end)
            exact_end = max(exact_end, with_phase.step_at(unit, already_read + amount))

        batches = with_phase
        start = nearest_step(exact_end)
        phase_ends.append(start)
    return FittedRamp(batches.with_batch(max(start, branch_step), final_batch_size), phase_ends)
