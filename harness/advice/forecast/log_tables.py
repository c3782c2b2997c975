"""Read another trainer's log into a table of losses and rates for each run in it.

This is the only part of the forecast that knows of file formats, and of how trainers and trackers
name their columns. What the numbers mean is left to `sources`.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.errors import InputError
from harness.system.logs import Log, Series, is_rate, reading, words

_LOSS_WORDS = re.compile(r"loss|\b(nll|ce|xent|cross entropy|bpb|bpc)\b")
_HELD_OUT_WORDS = re.compile(r"\b(val|valid|validation|eval|dev|test)\b")
_OTHER_METRIC_WORDS = re.compile(
    r"\b(acc|accuracy|f1|auroc|auc|precision|recall|bleu|reward|perplexity|ppl)\b"
)
# W&B exports the runs of a chart side by side, with columns that are named `RUN - METRIC`.
_RUN_SEPARATOR = " - "
# TensorBoard exports one scalar a file, in a column of this name.
_UNNAMED_COLUMN = "value"


@dataclass(frozen=True)
class LogTable:
    """What a log says of one run. Losses and rates each have steps of their own, with gaps."""

    name: str
    origin: str
    """The file, with the run's name if the file gives one, for messages."""
    metric: str
    losses: Series
    rates: Series


def read_log(source: str, metric: str | None) -> list[LogTable]:
    """Read a CSV log, or two as `LOSS.csv+RATES.csv`, into a table for each of its runs.

    `metric` names the column of losses. By default it is the validation loss, or the only loss.
    """
    loss_file, rate_file = _split_source(source)
    # `reading` turns a ValueError in its block into a refusal that names the file.
    with reading(loss_file, "") as log:
        losses = _read_losses(log, metric)
        if loss_file == rate_file:
            if not any(map(is_rate, log.names)):
                raise ValueError(
                    "has no column named lr. Join it with the rates' file: "
                    f"{loss_file.name}+RATES.csv"
                )
            rates = _read_rates(log, list(losses))
    if loss_file != rate_file:
        with reading(rate_file, "") as log:
            rates = _read_rates(log, list(losses))

    tables = []
    for run, (column_name, series) in losses.items():
        origin = f"{loss_file} ({run})" if run else str(loss_file)
        loss_name = _metric_name(column_name, loss_file, origin)
        tables.append(LogTable(run or loss_file.stem, origin, loss_name, series, rates[run]))
    return tables


def names_a_loss(metric: str) -> bool:
    """Return whether a metric is a loss, by its name."""
    return bool(_LOSS_WORDS.search(words(metric)))


def _split_source(source: str) -> tuple[Path, Path]:
    """Return the file of the losses and that of the rates, which may be the same."""
    # A file's own name may hold a plus, so try the whole text first, and then each plus in turn.
    pairs = [(source, source)]
    for index, character in enumerate(source):
        if character == "+":
            pairs.append((source[:index], source[index + 1 :]))
    for loss_name, rate_name in pairs:
        loss_file = Path(loss_name).expanduser()
        rate_file = Path(rate_name).expanduser()
        if loss_file.is_file() and rate_file.is_file():
            return loss_file, rate_file
    raise InputError(
        source, "is not a run, a sweep, a CSV log, or two of those as LOSS.csv+RATES.csv"
    )


def _read_losses(log: Log, metric: str | None) -> dict[str, tuple[str, Series]]:
    """Return, by run, the name of the chosen column of losses and its values."""
    losses = {}
    for run, columns in _group_by_run(log, log.columns(_is_loss_column)).items():
        column = _choose_loss_column(log, columns, metric)
        # A NaN is let through, since it shows that the run diverged.
        series = log.series(column, _step_column(log), any_number=True)
        losses[run] = (log.names[column], series)
    return losses


def _read_rates(log: Log, runs: Sequence[str]) -> dict[str, Series]:
    """Return the rates of each of `runs`. If there is only one run, its name need not match."""
    columns_by_run = _group_by_run(log, log.columns(is_rate))
    has_several_runs = len(runs) > 1 or len(columns_by_run) > 1
    rates = {}
    for run in runs:
        columns = columns_by_run.get(run, []) if has_several_runs else None
        rates[run] = log.series(log.rates(columns), _step_column(log))
    return rates


def _group_by_run(log: Log, columns: Sequence[int]) -> dict[str, list[int]]:
    """Group columns by the run that they name. A log that names no runs has one, called ""."""
    if not columns:
        return {"": []}
    columns_by_run: dict[str, list[int]] = {}
    for column in columns:
        run = log.names[column].rpartition(_RUN_SEPARATOR)[0]
        columns_by_run.setdefault(run, []).append(column)
    return columns_by_run


def _is_loss_column(name: str) -> bool:
    return names_a_loss(name) and "scale" not in words(name)  # not fp16's loss scale


def _choose_loss_column(log: Log, columns: list[int], metric: str | None) -> int:
    if metric:
        accepted = (words(metric), _UNNAMED_COLUMN)
        matches = [column for column in columns if words(log.names[column]) in accepted]
    else:
        held_out = [column for column in columns if _is_held_out(log.names[column])]
        matches = held_out or columns
    return log.only(matches, metric or "loss", "Choose one with --metric")


def _is_held_out(name: str) -> bool:
    return bool(_HELD_OUT_WORDS.search(words(name)))


def _step_column(log: Log) -> int:
    if log.steps is None:
        raise ValueError("has no column named step, and a forecast counts updates")
    return log.steps


def _metric_name(column_name: str, file: Path, origin: str) -> str:
    """Return what to call a column of losses. For an unnamed one, the file's name is the clue."""
    if column_name.lower() != _UNNAMED_COLUMN:
        return column_name.rpartition(_RUN_SEPARATOR)[2]
    if _OTHER_METRIC_WORDS.search(words(file.stem)):
        raise InputError(
            origin, "by its name this is not a loss, and the law holds only for losses"
        )
    return "loss"
