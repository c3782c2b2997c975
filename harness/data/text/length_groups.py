"""Divide an update into micro-batches of rows that are alike in length, which need little padding.

Each update keeps its rows, and the engine weights its micro-batches, so its loss stays the same.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from harness.clock.batches import BatchSchedule
from harness.data.feeds import BatchRequest, WorkerFeed
from harness.engine.feed import BatchSplit

if TYPE_CHECKING:
    from harness.data.splits import Rows

_PASS_COST_IN_TOKENS = 200
"""About how many tokens take as long as a further pass does, which reads every weight again."""


@dataclass(kw_only=True)
class LengthGroupedFeed(WorkerFeed):
    """A feed that divides each micro-batch further, where that saves more than it costs."""

    lengths: NDArray[np.int64] | None
    """The tokens in each training row. With None, nothing is divided."""

    def _train_requests(
        self, step: int, batch_split: BatchSplit, batch_schedule: BatchSchedule
    ) -> Iterator[BatchRequest]:
        for request in super()._train_requests(step, batch_split, batch_schedule):
            if self.lengths is None or batch_split.equal_passes:
                yield request
                continue
            groups = []
            weights = []
            for rows, weight in zip(request.micro_batch_rows, request.weights, strict=True):
                by_length = rows[np.argsort(self.lengths[rows], kind="stable")]
                for group in _divide(by_length, self.lengths):
                    groups.append(group)
                    weights.append(weight * len(group) / len(rows))
            yield request._replace(micro_batch_rows=groups, weights=weights)


def _divide(rows: Rows, lengths: NDArray[np.int64]) -> list[Rows]:
    """Cut rows that are sorted by length wherever that saves the most padding, while it pays."""
    sorted_lengths = lengths[rows]
    savings = np.arange(1, len(rows) + 1) * (sorted_lengths[-1] - sorted_lengths)
    if savings.max() <= _PASS_COST_IN_TOKENS:
        return [rows]
    cut = int(savings.argmax()) + 1
    return _divide(rows[:cut], lengths) + _divide(rows[cut:], lengths)
