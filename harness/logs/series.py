"""Pair a column's values with their steps or epochs, in order and each once."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from harness.logs import names
from harness.logs.interleaved import refuse_interleaved_runs
from harness.logs.numbers import parse_column, parse_steps
from harness.logs.table import Column, Log


class Series(NamedTuple):
    """The values of a column, in the order of their counter."""

    at: list[float]
    """The step or the epoch of each value."""
    values: list[float]


def read_series(log: Log, column: Column, counter: Column, any_number: bool = False) -> Series:
    """Return a column's values against `counter`. There must be at least one.

    Where a resumed run went back and logged steps again, its later rows count. If the trainer is
    known, steps become updates counted from 0, and a value from before the first is left out.
    """
    if not column.cells:
        raise ValueError(f"has no rows with a value for {column.name}")
    values = parse_column(log, column, any_number=any_number)
    positions = _positions(log, column, counter)
    series = Series(positions, values)
    if not all(before < after for before, after in pairwise(positions)):
        if names.is_rate(column.name) and not log.guesses_steps:
            refuse_interleaved_runs(log, column, positions)
        series = _without_repeats(log, series, column.rows, counter.name)
    if column.shift and counter.name == "step":
        return shifted(series, column.shift)
    return series


def shifted(series: Series, shift: float) -> Series:
    """Return the series with `shift` added to each step, and without those that fall below 0."""
    positions = [at + shift for at in series.at if at + shift >= 0]
    if not positions:
        raise ValueError("has no values from after the first update")
    return Series(positions, series.values[-len(positions) :])


def is_consecutive(counts: Sequence[float]) -> bool:
    """Return whether the counts are 0, 1, 2... or 1, 2, 3..."""
    return counts[0] in (0, 1) and all(after == before + 1 for before, after in pairwise(counts))


def _positions(log: Log, column: Column, counter: Column) -> list[float]:
    """Return the counter's number in each row that has a value in `column`."""
    # An epoch may be a fraction, and a step may have its thousands grouped.
    parse = parse_column if names.is_epoch(counter.name) else parse_steps
    counts = parse(log, counter)
    if column.rows == counter.rows:
        return counts
    count_of = dict(zip(counter.rows, counts, strict=True))
    try:
        return [count_of[row] for row in column.rows]
    except KeyError as error:
        raise ValueError(f"{log.row_word} {error}: has no {counter.name}") from None


def _without_repeats(log: Log, series: Series, rows: list[int], counter_name: str) -> Series:
    # A trainer appends to its log, but a spreadsheet's rows may be sorted in any way.
    is_in_written_order = log.format != "csv"
    value_at: dict[float, float] = {}
    latest_first: list[float] = []  # a heap of the negated steps, so that going back is cheap
    previous_at = -math.inf
    for row, at, value in zip(rows, series.at, series.values, strict=True):
        went_back = at < previous_at and (is_in_written_order or at in value_at)
        if went_back:
            starts_again = at <= series.at[0] if is_in_written_order else at == series.at[0]
            # An attempt that was given up is replaced by one that gets further.
            gets_further = is_in_written_order and series.at[-1] > -latest_first[0]
            if starts_again and not gets_further:
                advice = "Keep one run in a file"
                if log.format == "events":
                    advice = "Keep one run in a folder, or name one event file"
                raise ValueError(
                    f"{log.row_word} {row}: {counter_name} starts again at {at:g}. {advice}"
                )
            while latest_first and -latest_first[0] >= at:
                del value_at[-heapq.heappop(latest_first)]
        if at not in value_at:
            heapq.heappush(latest_first, -at)
        value_at[at] = value
        previous_at = at
    positions = sorted(value_at)
    return Series(positions, [value_at[at] for at in positions])
