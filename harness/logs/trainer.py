"""What is known of the logs of transformers' Trainer, in trainer_state.json and in event files.

Its step is the number of updates that are done, so a row at step s is of update s - 1. Before
transformers 4.51 it logged the rate after the scheduler's step, which is the rate of update s.
"""

from __future__ import annotations

from dataclasses import replace

from harness.logs import names
from harness.logs.table import Column, Log

FIRST_TO_LOG_USED_RATE = (4, 51)


def as_trainer_log(log: Log, logs_next_rate: bool) -> Log:
    """Return the log with each column's `shift`, and without what was logged after training."""
    steps = log.column("step")
    if steps is None:
        return log
    summary = log.column("train_loss") or log.column("train/train_loss")
    columns = []
    for column in log.columns:
        if column is summary:  # its one value is the mean over the whole run
            continue
        if summary and names.is_held_out(column.name):
            column = _without_later_evaluations(column, steps, summary)
        is_next_rate = logs_next_rate and names.is_rate(column.name)
        columns.append(replace(column, shift=0 if is_next_rate else -1))
    return replace(log, columns=columns)


def _without_later_evaluations(column: Column, steps: Column, summary: Column) -> Column:
    """Leave out an evaluation that follows the run's summary.

    It has the last step, but may be of the best checkpoint, or on another set.
    """
    last_summary_row = summary.rows[-1]
    if column.rows[-1] < last_summary_row:
        return column
    step_of = dict(zip(steps.rows, steps.cells, strict=True))
    trimmed = Column(column.name)
    for row, cell in zip(column.rows, column.cells, strict=True):
        if row < last_summary_row or step_of.get(row) != step_of.get(last_summary_row):
            trimmed.rows.append(row)
            trimmed.cells.append(cell)
    return trimmed
