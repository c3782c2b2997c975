"""Notice a table whose rows take turns between several runs, as `run,step,lr,loss` sorted by step.

A repeated step is otherwise taken for a resume, and all but one of the runs would be dropped.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from harness.logs import names
from harness.logs.table import Cell, Column, Log

_MAX_RUNS = 100  # a column of more values than this is a measurement, and no label


def refuse_interleaved_runs(log: Log, rates: Column, steps: Sequence[float]) -> None:
    """Refuse a log in which a label tells apart several rates for the same steps.

    `steps` has the step of each cell of `rates`.
    """
    if len(set(zip(steps, rates.cells, strict=True))) == len(set(steps)):
        return  # the repeated steps agree on the rate
    for column in log.columns:
        if names.is_loss(column.name):
            continue
        label_of = dict(zip(column.rows, column.cells, strict=True))
        labels = [label_of.get(row) for row in rates.rows]
        if _tell_runs_apart(labels, steps):
            raise ValueError(
                f"has rows for {len(set(labels))} values of {column.name} in turn, with different "
                "rates at the same step. Keep one run in a file"
            )


def _tell_runs_apart(labels: Sequence[Cell | None], steps: Sequence[float]) -> bool:
    """Return whether the labels take turns, and the rows of each one go through the steps once."""
    distinct = set(labels)
    if None in distinct or not 2 <= len(distinct) <= min(_MAX_RUNS, len(labels) // 2):
        return False
    if any(names.is_held_out(str(label)) for label in distinct):  # the phases of one run
        return False
    # A resumed run may have a new label, and then the old one never comes back.
    changes = sum(before != after for before, after in pairwise(labels))
    takes_turns = changes >= 2 * len(distinct) - 1
    return takes_turns and len(set(zip(labels, steps, strict=True))) == len(labels)
