"""Join the logs of a run that was resumed into a new file, as Lightning does in `version_1`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

from harness.logs.reading import refusing
from harness.logs.table import Column, Log

_LONGEST_HOLE = 0.1  # of the run: a killed trainer loses the rows that it had not yet written


def begins_midway(steps: Sequence[float]) -> bool:
    """Return whether a log's first step comes later than its logging interval explains."""
    return steps[0] > _longest_gap(steps)


def join(
    pieces: Sequence[tuple[str, Log]], steps_of: Callable[[Log], Sequence[float]], key: str = ""
) -> Log:
    """Join a run's logs, each of which must take up where the one before it left off.

    Each piece is a log after its name in messages. `key` is the setting that a refusal is under.
    """
    first_name, first_log = pieces[0]
    earlier_steps: Sequence[float] = []
    for name, log in pieces:
        with refusing(name, key):
            if log.format != first_log.format:
                raise ValueError(f"is in another format than {first_name}")
            steps = steps_of(log)
            if earlier_steps:
                _check_follows(earlier_steps, steps)
            earlier_steps = steps
    return _concatenate([log for _, log in pieces])


def _check_follows(earlier: Sequence[float], later: Sequence[float]) -> None:
    """Refuse a log, given by its steps, that does not take up where the one before it left off."""
    if later[0] <= earlier[0]:
        raise ValueError(
            f"begins at {later[0]:,.0f}, and the log before it at {earlier[0]:,.0f}. Join the logs "
            "of a resumed run in the order that they were written"
        )
    if later[0] - earlier[-1] > _longest_gap(later) + _LONGEST_HOLE * later[-1]:
        raise ValueError(
            f"begins at {later[0]:,.0f}, and the log before it ends at {earlier[-1]:,.0f}. Join "
            "all the logs of a resumed run"
        )


def _concatenate(logs: Sequence[Log]) -> Log:
    """Return one log with the rows of each in turn. Their columns may differ."""
    columns: dict[str, Column] = {}
    rows: list[int] = []
    for log in logs:
        offset = rows[-1] if rows else 0
        rows += [offset + row for row in log.rows]
        for column in log.columns:
            whole = columns.setdefault(column.name, Column(column.name, shift=column.shift))
            whole.rows += [offset + row for row in column.rows]
            whole.cells += column.cells
    return Log(logs[0].format, list(columns.values()), rows, row_word="joined row")


def _longest_gap(steps: Sequence[float]) -> float:
    return max((after - before for before, after in pairwise(steps)), default=0)
