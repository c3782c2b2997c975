"""What the engine needs from a task."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from harness.engine.findings import Findings

if TYPE_CHECKING:
    from torch import Tensor, nn

Count: TypeAlias = "float | Tensor"
"""How many things a mean is taken over. As a tensor it may stay on the device."""


class Task(ABC):
    """A task turns a model and a batch into a loss and metrics.

    Subclass it, and write `loss`. The other methods are optional. The attribute `engine_step` is
    the number of updates completed, and `monitor` is the default for `trainer.monitor`.

    >>> class MeanAbsoluteError(harness.Task):
    ...     def loss(self, model, batch):
    ...         inputs, targets = batch
    ...         return (model(inputs) - targets).abs().mean()
    >>> task = MeanAbsoluteError()  # for harness.fit
    """

    monitor = "val_loss:min"
    """The default for `trainer.monitor`."""

    targets: tuple[str, ...] | None = None
    """The kinds of `DataInfo.targets` that it can learn from, or None for any."""

    engine_step = 0
    """The updates completed so far. The engine sets it."""

    engine_findings = Findings()
    """What was found out about the model and the data. It is set before training."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Tensor | Mapping[str, Tensor]:
        """Return the batch's mean loss, or a mapping with that as `loss` and other means to log."""

    def loss_count(self, batch: Any) -> Count | None:
        """Return how many things the loss is a mean over, such as the batch's real tokens.

        Micro-batches, ranks and validation batches are weighted by it. None stands for the
        batch's examples.
        """
        return None

    def metrics(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        """Return a validation batch's metrics by name: by default, the loss and its parts.

        Each is a mean over what `loss_count` counts, a vector with one value for each example,
        or a torchmetrics metric that has been updated with the batch.
        """
        from torch import Tensor

        loss = self.loss(model, batch)
        metrics = dict(loss) if isinstance(loss, Mapping) else {"loss": loss}
        for name, value in metrics.items():
            if isinstance(value, Tensor):  # shape (1,) would be taken for one value an example
                metrics[name] = value.squeeze()
        return metrics

    def metric_count(self, name: str, batch: Any) -> Count | None:
        """Return how many things the metric `name` is a mean over, if not what the loss is."""
        return None

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        """Return a whole set's mean metrics, with any that follow from them, as perplexity does."""
        return means


def set_engine_step(task: Task, step: int) -> None:
    """Tell a task how many updates are complete, even if it is a frozen dataclass."""
    object.__setattr__(task, "engine_step", step)


def set_findings(task: Task, findings: Findings) -> None:
    """Hand a task the record of what was found out, even if it is a frozen dataclass."""
    object.__setattr__(task, "engine_findings", findings)
