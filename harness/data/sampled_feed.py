"""The feed whose batches a sampler decides."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from harness.clock.batches import BatchSchedule, Segment
from harness.data.feeds import BatchRequest, WorkerFeed
from harness.data.sampling import Sampling
from harness.engine.feed import BatchSplit


@dataclass(kw_only=True)
class SampledFeed(WorkerFeed):
    """A feed that trains on the rows of a `Sampling`. To resume, it skips rows and loads none."""

    sampling: Sampling

    def constant_batch_schedule(self) -> BatchSchedule:
        """Return the batch schedule in which every epoch is as long as the first."""
        batch_size = 1 if self.sampling.counts_batches else self.batch_size
        return BatchSchedule((Segment(0, batch_size, self.sampling.length(0)),))

    def _train_requests(
        self, step: int, batch_split: BatchSplit, batch_schedule: BatchSchedule
    ) -> Iterator[BatchRequest]:
        first = batch_schedule.batch(step)
        start = first.places.start
        for epoch, sampled in self.sampling.passes(first.epoch):
            for number, rows in enumerate(sampled.batches(self.batch_size, start)):
                micro_batches = batch_split.weighted_micro_batches(len(rows))
                micro_batch_rows = [rows[span] for span, _ in micro_batches]
                weights = [weight for _, weight in micro_batches]
                yield BatchRequest("train", epoch, number, micro_batch_rows, weights)
            start = 0
