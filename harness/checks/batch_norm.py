"""Refuse batch sizes that would leave a batch norm with a single value to normalise."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from torch import Tensor, nn

from harness.clock import Clock
from harness.clock.batches import BatchSchedule
from harness.engine.feed import BatchSplit
from harness.engine.modes import training_batch_norms
from harness.errors import FullKeyError


@contextmanager
def count_norm_values(model: nn.Module) -> Iterator[list[int]]:
    """Yield a list that collects how many values a channel each call of a batch norm gets.

    A norm that gets no more than one from each example can't train on one example. One that has a
    value for each pixel, or for each node of a graph, can.
    """
    counts: list[int] = []

    def note_input(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs:
            counts.append(len(inputs[0]) * inputs[0].shape[2:].numel())

    with ExitStack() as hooks:
        for norm in training_batch_norms(model):
            if not isinstance(norm, nn.SyncBatchNorm):  # it sees the other ranks' examples
                hooks.enter_context(norm.register_forward_pre_hook(note_input))
        yield counts


def refuse_lone_example(clock: Clock, batch_split: BatchSplit, first_step: int) -> None:
    """Refuse a run in which, from `first_step` on, some forward pass would have one example."""
    if not (clock.examples and clock.batch_size):  # a stream's batches are not known ahead
        return
    if clock.counts_batches:  # nor are a batch sampler's
        return
    for size, which_batch in _batch_sizes(clock, clock.examples, first_step).items():
        if not _has_lone_example(batch_split, size):
            continue
        if size > 1 and (batch_split.micro_batch_size or size) < size:
            key = "trainer.micro_batch_size"
        elif clock.ramp:
            key = "data.batch_ramp"
        else:
            key = "data.batch_size"
        raise FullKeyError(
            key,
            f"{which_batch}, {size} of the {clock.examples:,} examples, leaves one alone in a "
            "forward pass, and the model's batch norm needs two. Choose another size",
        )


def _batch_sizes(clock: Clock, examples: int, first_step: int) -> dict[int, str]:
    """Return each batch size that the rest of the run has, with words for where it occurs."""
    schedule = BatchSchedule(clock.segments)
    ends = [segment.step for segment in schedule.segments[1:]] + [clock.total]
    sizes = {}
    for segment, segment_end in zip(schedule.segments, ends, strict=True):
        start = max(segment.step, first_step)
        end = min(segment_end, clock.total)
        if start < end:
            sizes[min(segment.batch_size, examples)] = "a batch"
        # A segment may begin in mid-epoch. Its later epochs all end as its second one does.
        first_epoch = schedule.epoch(start)
        for epoch in (first_epoch + 1, first_epoch + 2):
            last_step = int(segment.step_at(epoch * examples)) - 1
            if start <= last_step < end:
                places = schedule.batch(last_step).places
                sizes.setdefault(places.stop - places.start, "an epoch's last batch")
    return sizes


def _has_lone_example(batch_split: BatchSplit, size: int) -> bool:
    for rank in range(batch_split.ranks):
        micro_batches = replace(batch_split, rank=rank).micro_batches(size)
        if any(rows.stop - rows.start == 1 for rows in micro_batches):
            return True
    return False
