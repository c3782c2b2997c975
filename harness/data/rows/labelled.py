"""What the sources with a target column have in common: telling classes from values."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from harness.data.rows.cells import holds_numbers, to_number
from harness.data.rows.columns import Columns
from harness.data.rows.source import RowSource
from harness.errors import InputError, join_names

if TYPE_CHECKING:
    from numpy.typing import NDArray

log = logging.getLogger(__name__)

_FEW_CLASSES = 20
_ROWS_PER_CLASS = 2
"""A column whose values occur less often than this, on average, is taken to hold no classes."""


@dataclass(frozen=True, kw_only=True)
class LabelledRows(RowSource):
    """Rows with a column to predict, `target`. Those in which it is empty are left out."""

    target: str | None = None
    task_targets: tuple[str, ...] | None = field(default=None, init=False, repr=False)
    """The kinds of target that the task can learn. The run fills this in."""

    def stored_size(self) -> int:
        """Return the number of rows that have a target."""
        return len(self.parts["train"].rows)

    @cached_property
    def parts(self) -> dict[str, Columns]:
        """The rows of each stored part."""
        if self.target is None:
            raise InputError("target", "is required: the name of the column to predict")
        return {part: Columns(reader, self.target) for part, reader in self.readers.items()}

    def warn_of_rows_without_target(self) -> None:
        """Say how many rows of each part were left out, and which was the first."""
        for part in self.parts.values():
            if part.without_target:
                log.warning(
                    "data.target: %s is empty in %s rows, which are left out. The first is %s",
                    part.target,
                    f"{len(part.without_target):,}",
                    part.without_target[0].place,
                )

    def choose_classes(self, most_numbered_classes: float = _FEW_CLASSES) -> list[str] | None:
        """Return the names of the target's classes, or None if it holds values to regress on.

        Starting weights decide that, or else the task. Otherwise words are classes, and so are
        whole numbers if there are at most `most_numbered_classes` of them.
        """
        if "classes" in self.inherited_preparation:
            inherited: list[str] | None = self.inherited_preparation["classes"]
            return inherited
        if self.task_targets == ("values",):
            return None
        part = self.parts["train"]
        names = sorted(set(part.words(part.target)), key=_numbers_first)
        if self.task_targets == ("classes",):
            return names

        repeat = len(names) * _ROWS_PER_CLASS <= len(part.rows)
        if holds_numbers(part.cells(part.target)):
            are_whole = all(number.is_integer() for number in self.target_values(part).tolist())
            return names if are_whole and repeat and len(names) <= most_numbered_classes else None
        if not repeat and len(names) > _FEW_CLASSES:
            raise InputError(
                "target",
                f"{part.target} has {len(names):,} different texts in {len(part.rows):,} rows, so "
                "they are no classes. To generate them, use data=text_table with a model such as "
                "google-t5/t5-small. To classify anyway, set task=classification",
            )
        return names

    def class_indices(self, part: Columns, classes: Sequence[str]) -> NDArray[Any]:
        """Return the index of each row's class. A class that is not among `classes` is refused."""
        import numpy as np

        index_of = {name: index for index, name in enumerate(classes)}
        names = part.words(part.target)
        for row, name in enumerate(names):
            if name not in index_of:
                known = join_names(classes, _FEW_CLASSES)
                raise part.refusal(row, f"{part.target} is {name!r:.40}, and not one of {known}")
        return np.array([index_of[name] for name in names], np.int64)

    def target_values(self, part: Columns) -> NDArray[Any]:
        """Return the number that is to be predicted for each row."""
        values = part.numbers(part.target)
        for row, value in enumerate(values.tolist()):
            if math.isnan(value):
                cell = part.rows[row].cells[part.target]
                cause = f"{part.target} is {cell!r}. Leave it empty, and the row is left out"
                raise part.refusal(row, cause)
        return values

    def describe_target(self, classes: Sequence[str] | None) -> str:
        """Return a phrase on what is predicted, with the setting that overrides it."""
        name = self.parts["train"].target
        if classes is None:
            return f"{name} is a number to predict (task=classification takes it for classes)"
        phrase = f"{name} has {len(classes):,} classes: {join_names(classes, _FEW_CLASSES)}"
        if holds_numbers(classes):
            phrase += " (task=regression takes it for a number)"
        return phrase


def count_classes(indices: NDArray[Any], classes: Sequence[str]) -> tuple[int, ...]:
    """Return how often each class occurs among `indices`."""
    import numpy as np

    return tuple(np.bincount(indices, minlength=len(classes)).tolist())


def _numbers_first(name: str) -> tuple[float, str]:
    """Sort 2 before 10, and both before words."""
    number = to_number(name)
    return (math.inf if number is None or math.isnan(number) else number, name)
