"""Lay out the epochs of a run whose sampler decides how long each of them is."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Protocol

from harness.clock.batches import Amount, BatchSchedule
from harness.clock.durations import UPDATES
from harness.errors import InputError

MOST_COUNTED_EPOCHS = 100_000


class SampledEpochs(Protocol):
    """What a clock needs to know of the epochs that a sampler gives."""

    @property
    def counts_batches(self) -> bool:
        """Whether it gives whole batches. The clock then takes each batch for one example."""

    @property
    def may_vary(self) -> bool:
        """Whether one epoch may be longer than another."""

    def length(self, epoch: int) -> int:
        """Return the examples in an epoch or, if it `counts_batches`, the batches."""

    def first_batch_size(self) -> int:
        """Return the examples in the run's first batch."""


def fit_epochs(
    key: str,
    batches: BatchSchedule,
    epochs: SampledEpochs,
    run_length: tuple[Fraction, str],
    branch_step: int,
) -> BatchSchedule:
    """Return `batches` with each epoch at its true length, from `branch_step` to the run's end.

    A new segment begins wherever an epoch is not as long as the one before it. `run_length` is the
    parsed value of the setting `key`.
    """
    amount, unit = run_length
    current = batches.segment(branch_step)
    assert current.examples, "sampled data has epochs"
    if unit != UPDATES:
        batches.check_countable(key, unit)
    first_epoch, start = divmod(int(current.position_at(branch_step)), current.examples)
    segments = list(batches.before(branch_step + 1).segments)
    step = branch_step
    read: Amount = 0 if unit == UPDATES else batches.measure(unit, step)

    for epoch in range(first_epoch, first_epoch + MOST_COUNTED_EPOCHS):
        length = epochs.length(epoch)
        if start >= length:  # a branch's new seed may give an epoch that is over already
            start = 0
            continue
        position = epoch * length + start
        if (current.examples, current.position_at(step)) != (length, position):
            if current.step == step:
                segments.pop()
            current = current._replace(step=step, examples=length, position=position)
            segments.append(current)
        step += math.ceil((length - start) / current.batch_size)
        read = step if unit == UPDATES else read + (length - start) * current.per_example(unit)
        start = 0
        if read > amount:
            return BatchSchedule(tuple(segments))
    raise InputError(
        key,
        f"spans more than {MOST_COUNTED_EPOCHS:,} epochs, and each of a sampler's epochs is "
        "counted before training. Have the sampler give longer epochs",
    )
