"""Tell from a column's name what it holds. Where the name does not say, the user does."""

from __future__ import annotations

import re

RUN_SEPARATOR = " - "
"""W&B exports the runs of a chart side by side, with columns that are named `RUN - METRIC`."""

STEP_NAMES = ("global step", "step", "steps", "iteration", "iter", "update", "updates")
"""In order of preference. A tracker's `step` counts calls of `log`, so a trainer's comes first."""
EPOCH_NAMES = ("epoch", "epochs")

_RATE_WORD = re.compile(r"\b(lr|learning ?rate|rate)\b")
_LOSS_WORD = re.compile(r"loss|\b(nll|ce|xent|cross entropy|bpb|bpc)\b")
_HELD_OUT_WORD = re.compile(r"\b(val|valid|validation|eval|dev|test)\b")
_TRAINING_WORD = re.compile(r"\b(train|training)\b")


def words(name: str) -> str:
    """Return a column's name as lower-case words: `train/Loss` gives `train loss`."""
    return " ".join(re.findall(r"[^\W_]+", without_run(name).lower()))


def without_run(name: str) -> str:
    """Return a column's name without the name of the run that W&B puts before it."""
    return name.rpartition(RUN_SEPARATOR)[2]


def run_of(name: str) -> str:
    """Return the name of the run that W&B has put before a column's name, or else ""."""
    return name.rpartition(RUN_SEPARATOR)[0]


def is_bound(name: str) -> bool:
    """Return whether this is the minimum or the maximum that W&B adds beside each column."""
    return name.upper().endswith(("__MIN", "__MAX"))


def is_unnamed(name: str) -> bool:
    """Return whether this is the one column of a download from TensorBoard."""
    return name.lower() == "value"


def is_step(name: str, step_name: str) -> bool:
    """Return whether a column has this name. Only `global step` may come after other words."""
    if step_name == "global step":
        return words(name).endswith(step_name)
    return words(name) == step_name


def mentions_steps(name: str) -> bool:
    """Return whether a name has a word for updates in it, as `train_step` has."""
    return not set(words(name).split()).isdisjoint(STEP_NAMES) and not is_loss(name)


def is_epoch(name: str) -> bool:
    """Return whether a column's name ends in the word epoch."""
    return words(name).rpartition(" ")[2] in EPOCH_NAMES


def is_rate(name: str) -> bool:
    """Return whether a column's name says that it holds a learning rate."""
    text = words(name)
    if text == "rate":
        return True
    if not _RATE_WORD.search(text):
        return False
    is_other_rate = "rate" in text.replace("learning rate", "").split()  # such as `error rate`
    is_other_setting = "momentum" in text.split() or "decay" in text.split()  # such as `lr decay`
    return not is_other_rate and not is_other_setting


def is_loss(name: str) -> bool:
    """Return whether a metric is a loss, by its name. The loss scale of fp16 is none."""
    text = words(name)
    return bool(_LOSS_WORD.search(text)) and "scale" not in text


def is_training(name: str) -> bool:
    """Return whether a name says that it is of the training set."""
    return bool(_TRAINING_WORD.search(words(name)))


def is_held_out(name: str) -> bool:
    """Return whether a name says that it is of a validation set or a test set."""
    return bool(_HELD_OUT_WORD.search(words(name)))
