"""Choose the loss to fit among a log's columns, and tell which set it was measured on."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path
from typing import Literal

from harness.logs import columns, names
from harness.logs.columns import Choice
from harness.logs.table import Column, Log

Split = Literal["validation", "training", "unstated"]
"""The set that a loss was measured on. One that is unstated is taken for a validation loss."""

_OTHER_METRIC_WORDS = re.compile(
    r"\b(acc\d?|accuracy|top\d|f1|auroc|auc|precision|recall|bleu|reward|perplexity|ppl)\b"
)
_PHASES = {"train", "training", "val", "valid", "validation", "eval", "dev", "test"}
_PLAIN_TABLE = 3  # columns: a step, a rate and a loss


def is_other_metric(name: str) -> bool:
    """Return whether a name is that of a metric which the law does not hold for."""
    return bool(_OTHER_METRIC_WORDS.search(names.words(name))) and not names.is_loss(name)


def has_loss(log: Log, metric: str | None) -> bool:
    """Return whether a log has a column that may be the loss to fit."""
    return any(column.cells for column in _candidates(_by_phase(log), metric))


def choose_loss(log: Log, metric: str | None, path: Path) -> Column:
    """Return the column called `metric`, or else the validation loss, or else the only loss."""
    log = _by_phase(log)
    column = columns.only(log, _candidates(log, metric), "loss", Choice("--metric", metric))
    if names.is_unnamed(column.name) and _OTHER_METRIC_WORDS.search(names.words(path.stem)):
        raise ValueError("by its name this is not a loss, and the law holds only for losses")
    return column


def split_of(log: Log, column: Column, path: Path) -> Split:
    """Return the set that a column's losses are of. For an unnamed one, the file's name tells."""
    name = path.stem if names.is_unnamed(column.name) else column.name
    if names.is_training(name):
        return "training"
    if names.is_held_out(name):
        return "validation"
    # Among the many things that a trainer logs, a bare `loss` is that of its latest batches.
    has_held_out_loss = any(map(_is_validation, columns.matching(log, names.is_loss)))
    if names.is_loss(column.name) and (has_held_out_loss or not log.has_only(_PLAIN_TABLE)):
        return "training"
    return "unstated"


def _candidates(log: Log, metric: str | None) -> list[Column]:
    unnamed = columns.matching(log, names.is_unnamed)
    if metric:
        return columns.named(log, metric) or unnamed
    all_losses = columns.matching(log, names.is_loss)
    losses = [column for column in all_losses if column.cells] or all_losses[:1]
    held_out = [column for column in losses if _is_validation(column)]
    not_test = [column for column in held_out if "test" not in names.words(column.name).split()]
    return not_test or held_out or losses or unnamed


def _is_validation(column: Column) -> bool:
    return names.is_held_out(column.name) and not names.is_training(column.name)


def _by_phase(log: Log) -> Log:
    """Split a `loss` into `train/loss` and `val/loss`, if another column says which each row is."""
    phases = next(filter(_names_phases, log.columns), None)
    if phases is None:
        return log
    phase_of = dict(zip(phases.rows, phases.cells, strict=True))
    split_columns = []
    for column in log.columns:
        states_its_set = names.is_training(column.name) or names.is_held_out(column.name)
        if states_its_set or not names.is_loss(column.name):
            split_columns.append(column)
            continue
        parts: dict[str, Column] = {}
        for row, cell in zip(column.rows, column.cells, strict=True):
            name = f"{phase_of[row]}/{column.name}" if row in phase_of else column.name
            if name not in parts:
                parts[name] = Column(name, shift=column.shift)
            parts[name].rows.append(row)
            parts[name].cells.append(cell)
        split_columns += parts.values()
    return replace(log, columns=split_columns)


def _names_phases(column: Column) -> bool:
    return any(isinstance(cell, str) and cell.lower() in _PHASES for cell in column.cells[:100])
