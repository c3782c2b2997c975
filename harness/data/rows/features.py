"""Turn a table's columns into a model's inputs, by rules that are fitted to its training rows.

A rule is a plain dict, since checkpoints and exports hold it. It has the `column`, and either
`categories`, which give one input each, or a `mean` and a `std`. With `marks_empty` a number has
a second input, which is 1 where the cell is empty.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from harness.data.rows.cells import holds_numbers, is_missing
from harness.data.rows.columns import Columns
from harness.data.rows.formats import UNNAMED

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from harness.data.splits import Rows

Rule = dict[str, Any]

_MOST_CATEGORIES = 100
_FEW_CATEGORIES = 10
_IDENTIFIER = re.compile(r"(.*[^A-Za-z])?(?i:id|index)|.*[a-z](Id|ID)|Unnamed: \d+|__index.*")
_ADVICE = ", or leave the column out with data.ignore"


def why_unfit(part: Columns, name: str) -> str | None:
    """Return why a column is no feature unless the user asks for it, or None if it is one."""
    cells = part.cells(name)
    if all(map(is_missing, cells)):
        return "empty"
    distinct = len(set(part.words(name)))
    # In a file that is sorted by its target, a row's number gives the answer away.
    if name.startswith(UNNAMED) or (_IDENTIFIER.fullmatch(name) and distinct == len(cells)):
        return "it identifies rows"
    most_categories = min(_MOST_CATEGORIES, max(_FEW_CATEGORIES, len(cells) // 2))
    if distinct > most_categories and not holds_numbers(cells):
        return f"{distinct:,} different texts"
    return None


def fit_rule(part: Columns, name: str, training_rows: Rows) -> Rule:
    """Return the rule for one column."""
    if not holds_numbers(part.cells(name)):
        words = part.words(name)
        categories = {words[row] for row in training_rows.tolist()} - {""}
        return {"column": name, "categories": sorted(categories)}
    numbers = part.numbers(name, _ADVICE)[training_rows]
    is_empty = np.isnan(numbers)
    return {"column": name, **fit_scale(numbers[~is_empty]), "marks_empty": bool(is_empty.any())}


def fit_scale(numbers: NDArray[Any]) -> dict[str, float]:
    """Return the `mean` and the `std` that standardise these numbers. A constant becomes 0."""
    if not len(numbers):
        return {"mean": 0.0, "std": 1.0}
    is_constant = numbers.min() == numbers.max()
    return {"mean": float(numbers.mean()), "std": 1.0 if is_constant else float(numbers.std())}


def apply_rules(part: Columns, rules: Sequence[Rule]) -> NDArray[np.float32]:
    """Return the inputs of every row. An empty cell, or a word that is new, gives zeros."""
    inputs = []
    for rule in rules:
        if "categories" in rule:
            index_of = {word: index for index, word in enumerate(rule["categories"])}
            indices = np.array([index_of.get(word, -1) for word in part.words(rule["column"])])
            inputs.append(indices[:, None] == np.arange(len(index_of)))
            continue
        numbers = part.numbers(rule["column"], _ADVICE)[:, None]
        inputs.append(np.nan_to_num((numbers - rule["mean"]) / rule["std"]))
        if rule["marks_empty"]:
            inputs.append(np.isnan(numbers))
    return np.concatenate(inputs, axis=1, dtype=np.float32)
