"""Check that a task is well formed, and fits the data."""

from __future__ import annotations

import logging
from dataclasses import fields

from harness.checks.ownership import is_ours
from harness.engine.findings import COUNTS
from harness.engine.task import Task
from harness.errors import FullKeyError, InputError, check_bool
from harness.store.schema import DataInfo
from harness.tasks import NextToken, OwnLoss
from harness.tasks.supervised import Supervised

log = logging.getLogger(__name__)

_TASK_FOR_TARGETS = {
    "classes": "classification",
    "values": "regression",
    "tokens": "next_token",
    "texts": "own_loss",
}


class NotSure(FullKeyError):
    """A setting can't be inferred by trying the model, so the user is asked to set `key`.

    `likeliest` is the best guess. A run that has begun can't take a new key, and uses that.
    """

    def __init__(self, key: str, cause: str, question: str = "", likeliest: object = None) -> None:
        super().__init__(key, f"can't be worked out: {cause}. {question}" if question else cause)
        self.likeliest = likeliest


def check_task(task: Task, info: DataInfo) -> None:
    """Refuse a task that can't learn from this data, or whose attributes clash with ours."""
    if info.targets and task.targets and info.targets not in task.targets:
        raise InputError(
            "task",
            f"needs targets that are {task.targets[0]}, and the data has {info.targets}: try "
            f"task={_TASK_FOR_TARGETS[info.targets]}. Integer labels are classes, and floats are "
            "values",
        )
    if not callable(task.loss_count):
        cause = "loss_count is the name of a method that the engine calls. Rename the attribute"
        raise InputError("task", cause)
    if isinstance(task, Supervised):
        _refuse_hidden_class_attributes(task)
    if isinstance(task, Supervised | OwnLoss) and task.count not in (None, *COUNTS):
        cause = f"must be examples, targets or null, not {task.count!r}"
        raise InputError("task.count", cause)
    if isinstance(task, NextToken) and task.shift_labels is not None:
        check_bool("task.shift_labels", task.shift_labels)
    if info.class_counts and sum(count > 0 for count in info.class_counts) == 1:
        log.warning("data: every training example is of one class, so there is nothing to learn")


def is_overridden(task: Task, method: str) -> bool:
    """Return whether the task's class gets this method from the user's code, and not from ours."""
    return not is_ours(getattr(type(task), method))


def _refuse_hidden_class_attributes(task: Supervised) -> None:
    """Refuse `class Mine(Classification): class_weights = ...`, which would have no effect.

    The base class's constructor sets each of its arguments on the instance, and so hides it.
    """
    for field in fields(task):
        in_class = getattr(type(task), field.name, field.default)
        if in_class is not field.default and getattr(task, field.name) is field.default:
            raise InputError(
                "task",
                f"{type(task).__name__} sets {field.name} in its class body, where the argument of "
                "that name hides it. Pass it to the constructor, or rename the attribute",
            )
