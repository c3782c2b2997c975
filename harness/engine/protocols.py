"""What the engine needs from data and from a task."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from harness.pace import Pace
from harness.store.schema import DataInfo

if TYPE_CHECKING:
    from torch import Tensor, nn

Count: TypeAlias = "float | Tensor"


@dataclass(frozen=True)
class Portion:
    """This rank's part of every batch."""

    rank: int = 0
    ranks: int = 1
    micro_batch_size: int | None = None
    in_step: bool = False
    """Whether every rank must make as many forward passes as any other."""

    def cuts(self, size: int) -> list[slice]:
        """One slice a forward pass. Over all ranks they cover `size` examples once."""
        start, stop = (-(-size * rank // self.ranks) for rank in (self.rank, self.rank + 1))
        # Even pieces, since batch norm can't train on a last piece of one example.
        passes = -(-(stop - start) // (self.micro_batch_size or size))
        edges = [stop - (stop - start) * i // passes for i in range(passes, 0, -1)]
        return [slice(a, b) for a, b in pairwise([*edges, stop])]

    def weighted(self, size: int) -> list[tuple[slice, float]]:
        """`cuts`, each with its share of the batch.

        A rank that has too few passes must still join the others', with examples at weight 0.
        """
        filler = slice(0, min(2, self.micro_batch_size or 2))
        own = [(c, (c.stop - c.start) / size) for c in self.cuts(size)]
        passes = len(replace(self, rank=0).cuts(size)) if self.in_step else 1  # rank 0 has most
        return own + [(filler, 0.0)] * (passes - len(own))


class Update(NamedTuple):
    """The data of one optimizer update."""

    pieces: list[tuple[Any, float]]
    """(batch, share of the global batch), one for each forward pass."""
    position: Callable[[], Any] | None = None
    """For a stream: the state from which to carry on after this update."""


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Sharded(Protocol):
    """A model whose weights are divided among the ranks, and gathered for each pass."""

    def gathered(self) -> Iterable[Tensor]:
        """The whole parameters, which get their gradients before the ranks' are summed."""

    def keeping_step(self) -> AbstractContextManager[None]:
        """Inside it, the ranks may make different numbers of forward passes."""


class Feed(Protocol):
    """Loaded data. It keeps no position, so reading from it never disturbs training."""

    info: DataInfo
    sizes: Mapping[str, int]
    """The examples in each split: `val`, maybe `train` and `test`, and any `val_<name>`."""

    def train(
        self, step: int, position: Any, portion: Portion, pace: Pace | None = None
    ) -> Generator[Update, None, None]:
        """Every update from `step` on, without end. Without `pace`, the batch size is fixed."""

    def evaluate(self, split: str, portion: Portion) -> Generator[tuple[Any, int], None, None]:
        """This rank's (batch, size) pairs of a split other than `train`."""


def validation_sets(feed: Feed) -> list[str]:
    return [split for split in feed.sizes if split.startswith("val")]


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
