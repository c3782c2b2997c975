"""A task's losses, and the weight that each micro-batch has in the whole batch's loss."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from harness.engine.feed import MicroBatch
from harness.engine.task import Count, Task
from harness.engine.world import World
from harness.errors import FullKeyError

_RESERVED_COLUMNS = ("step", "epoch", "lr", "elapsed", "grad_norm", "grad_norm_l1")


def named_losses(returned: Any) -> dict[str, Tensor]:
    """Check what `Task.loss` returned, and give it as scalar tensors: `loss` and its parts."""
    if isinstance(returned, Tensor) and returned.ndim == 0:
        return {"loss": returned}

    losses = returned if isinstance(returned, Mapping) else {"loss": returned}
    if not isinstance(losses.get("loss"), Tensor):
        raise FullKeyError("task", "`loss` must return a tensor, or a mapping with one as 'loss'")
    scalars = {}
    for name, value in losses.items():
        if name in _RESERVED_COLUMNS:
            raise FullKeyError("task", f"a part of the loss can't be called {name}: a column is")
        if not isinstance(value, Tensor | int | float) or torch.as_tensor(value).numel() != 1:
            raise FullKeyError("task", f"`loss` must give one number as {name!r}: take the mean")
        scalars[name] = torch.as_tensor(value, device=losses["loss"].device).reshape(())
    return scalars


def check_count(count: Any) -> Count | None:
    """Return a task's count as a Python number, unless reading it would wait for a device."""
    if count is None or (isinstance(count, Tensor) and not count.is_cpu):
        return count
    try:
        number = float(count)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise FullKeyError("task", f"a count must be one number, at least 0, not {count!r:.80}")
    return number


def loss_weights(task: Task, micro_batches: Sequence[MicroBatch], world: World) -> Sequence[Count]:
    """Return the factor by which to multiply each micro-batch's mean loss.

    It is the micro-batch's share of all that the whole batch counts, on all ranks. That is
    multiplied by the number of ranks, because their gradients are then averaged.
    """
    return start_loss_weights(task, micro_batches, world)()


def start_loss_weights(
    task: Task, micro_batches: Sequence[MicroBatch], world: World
) -> Callable[[], Sequence[Count]]:
    """Return a function that gives the `loss_weights`. Meanwhile the ranks add up their counts."""
    counts: list[Any] = [check_count(task.loss_count(batch)) for batch, _ in micro_batches]
    if any(count is None for count in counts):
        return lambda: [share * world.size for _, share in micro_batches]

    for index, (_, share) in enumerate(micro_batches):
        if not share:  # a filler, which only keeps this rank in step with the others
            counts[index] = counts[index] * 0

    if not any(isinstance(count, Tensor) for count in counts):
        wait_for_total = world.start_sum(sum(counts))

        def divide_by_total() -> Sequence[Count]:
            total = wait_for_total() or 1
            return [count / total * world.size for count in counts]

        return divide_by_total

    # The same sum again, for counts that are on a device, where reading them would wait.
    stacked = torch.stack([torch.as_tensor(c, device=world.device).float() for c in counts])
    weights = stacked / world.all_reduce_sum(stacked.sum()) * world.size
    return weights.nan_to_num().unbind


def apply_weight(loss: Tensor, weight: Count) -> Tensor:
    """Return `loss * weight`, which is 0 at weight 0 even if the loss, a mean of nothing, is NaN.

    The result keeps its graph, so that every rank makes a backward pass.
    """
    if isinstance(weight, Tensor):
        return torch.where(weight > 0, loss * weight, 0)
    if weight:
        return loss * weight
    never = loss.new_zeros((), dtype=torch.bool)
    return torch.where(never, loss, 0)


@contextmanager
def zero_gradients_if_empty(weight: Count, parameters: Iterable[Tensor]) -> Iterator[None]:
    """Make a backward pass add nothing to these parameters' gradients if `weight` is 0.

    A mean of nothing is 0/0, whose gradient is NaN even at weight 0. The choice is made on the
    device, so the weight is never read.
    """
    has_weight = torch.as_tensor(weight) > 0

    def zero_if_empty(gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.is_sparse:  # an autograd function may give None
            return gradient
        return torch.where(has_weight, gradient, 0)

    with ExitStack() as hooks:
        for parameter in parameters:
            if parameter.requires_grad:
                hooks.enter_context(parameter.register_hook(zero_if_empty))
        yield


@contextmanager
def set_gradients_aside(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Leave these parameters' gradients as they are now, whatever a backward pass adds."""
    earlier = {parameter: parameter.grad for parameter in parameters}
    for parameter in earlier:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in earlier.items():
            parameter.grad = gradient
