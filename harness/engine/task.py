"""What the engine needs from a task."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from harness.store.schema import DataInfo

if TYPE_CHECKING:
    from torch import Tensor, nn

Count: TypeAlias = "float | Tensor"


class Task(ABC):
    """Turns a model and a batch into a loss and metrics."""

    monitor = "val_loss:min"
    """The default for `trainer.monitor`."""

    targets: tuple[str, ...] | None = None
    """The kinds of `DataInfo.targets` it can learn from; None for any."""

    engine_step = 0
    """The updates completed so far. The engine sets it."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Tensor | Mapping[str, Tensor]:
        """The batch's mean loss, or a mapping with that as `loss` and other means to log."""

    def loss_count(self, batch: Any) -> Count | None:
        """How many things that loss is a mean over. None stands for the batch's examples."""
        return None

    def metrics(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        """Each is a mean over what `loss_count` counts, a vector with one value for each example,
        or a torchmetrics metric that has been updated with the batch."""
        loss = self.loss(model, batch)
        parts = loss if isinstance(loss, Mapping) else {"loss": loss}
        return {name: v.squeeze() if hasattr(v, "squeeze") else v for name, v in parts.items()}

    def metric_count(self, name: str, batch: Any) -> Count | None:
        """For a metric that is a mean over something else: how many of those there are."""
        return None

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        """Add whatever is computed from the means over the whole set."""
        return means


class Adjusting(Task):
    """A shipped task that must see the data, the model and a batch to tell how they are laid out.

    It keeps what it finds under a name that begins with `_harness_`, which is not saved as state.
    """

    def adjust_to_data(self, info: DataInfo, on_device: Callable[[Tensor], Tensor]) -> None:
        """Called once, before the model is."""

    def adjust_to_model(self, model: nn.Module, batches: Iterator[Any]) -> None:
        """Called once, in eval mode, before anything is trained. It takes the batches it needs."""
