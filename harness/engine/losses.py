"""A task's losses, and the weight that each piece of a batch has in the whole."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from harness.engine.task import Count, Task
from harness.engine.world import World
from harness.errors import FullKeyError

_COLUMNS = ("step", "epoch", "lr", "elapsed", "grad_norm", "grad_norm_l1")


def named_losses(returned: Any) -> dict[str, Tensor]:
    """What `Task.loss` returned, as `loss` and its parts."""
    if isinstance(returned, Tensor) and not returned.ndim:
        return {"loss": returned}
    named = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
    if not isinstance(named.get("loss"), Tensor):
        raise FullKeyError("task", "`loss` must return a tensor, or a mapping with one as 'loss'")
    for name, value in named.items():
        if name in _COLUMNS:
            raise FullKeyError("task", f"a part of the loss can't be called {name}: a column is")
        if not isinstance(value, Tensor | int | float) or torch.as_tensor(value).numel() != 1:
            raise FullKeyError("task", f"`loss` must give one number as {name!r}: take the mean")
    device = named["loss"].device
    return {n: torch.as_tensor(v, device=device).reshape(()) for n, v in named.items()}


def checked(count: Any) -> Count | None:
    """A count as a Python number, unless reading it would wait for a device."""
    if count is None or (isinstance(count, Tensor) and not count.is_cpu):
        return count
    try:
        if 0 <= (number := float(count)) < math.inf:
            return number
    except (TypeError, ValueError, RuntimeError):
        pass
    raise FullKeyError("task", f"a count must be one number, at least 0, not {count!r:.80}")


def count_of(task: Task, batch: Any) -> Count | None:
    method = task.loss_count  # a subclass may use the name for an attribute
    return checked(method(batch)) if callable(method) else None


def weights(task: Task, pieces: Sequence[tuple[Any, float]], world: World) -> Sequence[Count]:
    """Each piece's share of all that the batch counts, times the number of ranks."""
    counts: list[Any] = [count_of(task, batch) for batch, _ in pieces]
    if any(count is None for count in counts):
        return [share * world.size for _, share in pieces]
    # A piece with no share of the examples only keeps its rank in step.
    counts = [
        count if share else count * 0 for count, (_, share) in zip(counts, pieces, strict=True)
    ]
    if not any(isinstance(count, Tensor) for count in counts):
        total = world.all_reduce_sum(sum(counts)) or 1
        return [count / total * world.size for count in counts]
    stacked = torch.stack([torch.as_tensor(c, device=world.device).float() for c in counts])
    return (stacked / world.all_reduce_sum(stacked.sum()) * world.size).nan_to_num().unbind()


def weighted(value: Tensor, weight: Count) -> Tensor:
    """A mean over nothing is NaN, and at weight 0 it counts for nothing all the same."""
    if isinstance(weight, Tensor):
        return torch.where(weight > 0, value * weight, 0)
    return (
        value * weight if weight else torch.where(value.new_zeros((), dtype=torch.bool), value, 0)
    )


@contextmanager
def gradients_only_if(weight: Count, parameters: Iterable[Tensor]) -> Iterator[None]:
    """0/0 has a gradient of NaN even at weight 0. This drops it, without reading the weight."""
    counted = torch.as_tensor(weight) > 0

    def screen(gradient: Tensor) -> Tensor:
        return gradient if gradient.is_sparse else torch.where(counted, gradient, 0)

    with ExitStack() as hooks:
        for parameter in parameters:
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_hook(screen))
        yield
