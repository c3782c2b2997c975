"""Choose a log's columns: those that the user names, or else the only ones whose names fit."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from harness.errors import join_names
from harness.logs import names
from harness.logs.table import Column, Log

_MAX_LISTED = 40
_PLAIN_VALUE = re.compile(r"[A-Za-z_][\w/.-]*", re.ASCII)  # which an override need not quote


class Choice(NamedTuple):
    """The flag or the config key that names a column, and the name that the user gave it."""

    option: str
    name: str | None = None

    def as_typed(self, name: str) -> str:
        """Return what to add to a command in a shell, to choose the column of that name."""
        if not self.option.startswith("--"):
            value = name if _PLAIN_VALUE.fullmatch(name) else json.dumps(name, ensure_ascii=False)
            return shlex.quote(f"{self.option}={value}")
        joint = "=" if name.startswith("-") else " "
        return f"{self.option}{joint}{shlex.quote(name)}"


def matching(log: Log, is_wanted: Callable[[str], bool]) -> list[Column]:
    """Return the columns whose names are wanted."""
    columns = [column for column in log.columns if not names.is_bound(column.name)]
    return [column for column in columns if is_wanted(column.name)]


def named(log: Log, name: str) -> list[Column]:
    """Return the columns of that name or, if there are none, those of the same words."""
    exact = matching(log, lambda other: name in (other, names.without_run(other)))
    return exact or matching(log, lambda other: names.words(other) == names.words(name))


def only(log: Log, columns: Sequence[Column], what: str, choice: Choice) -> Column:
    """Return the one column in `columns`. None, or several that differ, is an error."""
    if not columns:
        refuse_missing(log, what, choice)
    first = columns[0]
    # Parameter groups often have the same rate, and then there is nothing to choose.
    if all(column.cells == first.cells and column.rows == first.rows for column in columns[1:]):
        return first
    listed = join_names((column.name for column in columns), _MAX_LISTED)
    advice = f"Choose one, as in {choice.as_typed(names.without_run(first.name))}"
    if names.without_run(first.name) == names.without_run(columns[1].name):
        advice = f"Choose one, as in {choice.as_typed(first.name)}"
    if first.name == columns[1].name:
        advice = "Keep one"
    raise ValueError(f"has {len(columns)} columns of {what}: {listed}. {advice}")


def refuse_missing(log: Log, what: str, choice: Choice, other_advice: str = "") -> NoReturn:
    """Say that no column holds the step, lr or loss, list them all, and show how to name one."""
    if not matching(log, bool):
        raise ValueError("has nothing logged in it")
    raise ValueError(
        f"has no column named {choice.name or what}, only {list_names(log)}. "
        f"Name the right one with {likely_choice(log, what, choice)}{other_advice}"
    )


def list_names(log: Log) -> str:
    """List a log's columns for a message."""
    return join_names((column.name for column in matching(log, bool)), _MAX_LISTED)


def likely_choice(log: Log, what: str, choice: Choice) -> str:
    """Return what to type to choose the column of the step, lr or loss, with a name that may do."""
    is_likely = {"step": names.mentions_steps, "lr": names.is_rate, "loss": names.is_loss}[what]
    likely = matching(log, is_likely)
    return choice.as_typed(names.without_run(likely[0].name) if likely else "NAME")


def rate_columns(log: Log, choice: Choice) -> list[Column]:
    """Return the columns that may hold the learning rate. One that is called `lr` wins."""
    if choice.name is not None:
        return named(log, choice.name)
    columns = matching(log, names.is_rate)
    # Keras adds an empty `val_learning_rate`, if the first epoch has no validation.
    columns = [column for column in columns if column.cells] or columns
    named_lr = [column for column in columns if names.words(column.name) == "lr"]
    return named_lr or columns


def step_column(log: Log) -> Column | None:
    """Return the column that counts updates, if its name or its place tells."""
    if log.format == "events":
        return log.column("step")
    axis = _chart_axis(log)
    # W&B's own `Step` counts calls of `log`, so a trainer's count beside it comes first.
    if axis and names.words(axis.name) != "step":
        return None if names.is_epoch(axis.name) else axis
    for step_name in names.STEP_NAMES:
        for column in log.columns:
            if names.is_step(column.name, step_name):
                return column
    return None


def epoch_column(log: Log) -> Column | None:
    """Return the column that counts epochs, if there is one."""
    columns = [column for column in log.columns if names.is_epoch(column.name)]
    if not log.guesses_steps:
        # Lightning ends the name of a metric that it has averaged in `_epoch`.
        columns = [column for column in columns if not names.is_loss(column.name)]
        columns.sort(key=lambda column: names.words(column.name) not in names.EPOCH_NAMES)
    return columns[0] if columns else None


def counter_of(log: Log, column: Column, choice: Choice) -> Column | None:
    """Return the column of steps, or else of epochs, that says where a column's values belong."""
    if choice.name is not None:
        return only(log, named(log, choice.name), "step", choice)
    steps = step_column(log)
    epochs = epoch_column(log)
    if steps is None:
        return epochs
    if epochs and set(column.rows).isdisjoint(steps.rows):
        return epochs
    return steps


def _chart_axis(log: Log) -> Column | None:
    """Return the x-axis of a chart that W&B has exported, whose other columns each name a run."""
    columns = [column for column in log.columns if column.name]
    if log.guesses_steps or len(columns) < 2:
        return None
    axis, *others = columns
    if not names.run_of(axis.name) and all(names.run_of(column.name) for column in others):
        return axis
    return None
