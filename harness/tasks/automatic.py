"""Choose one of our tasks by what the data's targets are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import nn

from harness.engine.task import Task
from harness.errors import FullKeyError
from harness.tasks.classification import Classification
from harness.tasks.next_token import NextToken
from harness.tasks.own_loss import OwnLoss
from harness.tasks.regression import Regression

_CLASS_SETTINGS = ("class_weights", "label_smoothing", "scores")


@dataclass(frozen=True, kw_only=True)
class Automatic(Task):
    """A task that classifies, regresses or generates, according to what the data's targets are.

    It becomes `Classification` for classes, `Regression` for numbers, `NextToken` for tokens, and
    `OwnLoss` for a text to generate. Its runs are ranked by the validation loss.

    `class_weights`, `label_smoothing` and `scores` are passed to `Classification`, and `criterion`
    to `Regression`. Setting one of them says what the targets are. `scores` defaults to `f1`.

    >>> task = Automatic(class_weights="balanced")
    """

    class_weights: str | Sequence[float] | Mapping[str, float] | None = None
    label_smoothing: float | None = None
    scores: str | Sequence[str] | None = None
    criterion: str | None = None

    def __post_init__(self) -> None:
        if self._settings(_CLASS_SETTINGS):
            object.__setattr__(self, "targets", ("classes",))
            if self.criterion is not None:
                cause = "is for numbers, and the task's other settings are for classes"
                raise FullKeyError("task.criterion", cause)
        elif self.criterion is not None:
            object.__setattr__(self, "targets", ("values",))

    def for_targets(self, targets: str | None) -> Task:
        """Return the task for this kind of `DataInfo.targets`."""
        if self.targets and targets not in self.targets:
            key = next(iter(self._settings([*_CLASS_SETTINGS, "criterion"])))
            raise FullKeyError(f"task.{key}", f"has no effect, since the targets are {targets}")
        task: Task
        if targets == "classes":
            settings = self._settings(_CLASS_SETTINGS)
            settings.setdefault("scores", "f1")
            task = Classification(**settings)
        elif targets == "values":
            task = Regression(**self._settings(["criterion"]))
        elif targets == "tokens":
            task = NextToken()
        elif targets == "texts":
            task = OwnLoss()
        else:
            self._refuse()
        # A search must know what it optimises before any data is read.
        object.__setattr__(task, "monitor", self.monitor)
        return task

    def loss(self, model: nn.Module, batch: Any) -> NoReturn:
        """Refuse, since only the task that `for_targets` returns has a loss."""
        self._refuse()

    def _refuse(self) -> NoReturn:
        cause = "auto needs data that says what its targets are. Choose one, such as classification"
        raise FullKeyError("task", cause)

    def _settings(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: vars(self)[name] for name in names if vars(self)[name] is not None}
