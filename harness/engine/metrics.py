"""Add up a task's metrics over the batches of one set, and over the ranks."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from harness.engine.losses import check_count
from harness.engine.task import Count, Task
from harness.engine.world import World
from harness.errors import FullKeyError


class MetricShapeError(FullKeyError):
    """A metric is neither a mean nor one value for each example."""


@runtime_checkable
class SetMetric(Protocol):
    """A metric of a whole set, such as one of torchmetrics. The task updates it with each batch."""

    def compute(self) -> Any:
        """Return the metric's value, or a mapping of values, over all that it has seen."""

    def reset(self) -> None:
        """Forget all that it has seen."""


@runtime_checkable
class _MaySync(Protocol):
    """torchmetrics' way to say whether `compute` gathers the states of all ranks."""

    sync_on_compute: bool


class _BatchValue(NamedTuple):
    """One metric on one batch."""

    total: Any
    """The mean times the examples. It stays on the device until the set is done."""
    examples: int
    counted: Count
    """How many things the mean was taken over, such as tokens."""


class MetricAccumulator:
    """Adds up one set's metrics, batch by batch, without waiting for the device."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._values: defaultdict[str, list[_BatchValue]] = defaultdict(list)
        self._set_metrics: dict[str, SetMetric] = {}

    def add(self, metrics: Mapping[str, Any], batch: Any, size: int) -> None:
        """Take what `Task.metrics` returned for a batch of `size` examples."""
        loss_count = check_count(self._task.loss_count(batch))
        for name, metric in metrics.items():
            if not isinstance(metric, Tensor) and isinstance(metric, SetMetric):
                self._set_metrics[name] = metric
                continue

            value = torch.as_tensor(metric).detach().float()
            count = check_count(self._task.metric_count(name, batch))
            if value.ndim == 1 and len(value) != size and count is not None:
                value = (
                    value.mean()
                )  # one value for each of what it counts, such as a graph's nodes
            if value.ndim:
                _check_one_value_an_example(name, value, size)
                total = value.sum()
                usual_count: Count = size
            else:
                total = value * size
                usual_count = size if loss_count is None else loss_count

            if count is None:
                count = usual_count
            self._values[name].append(_BatchValue(total, size, count))

    def means(self, world: World) -> dict[str, float]:
        """Return each ordinary metric's mean over all the batches of all ranks."""
        fetched = {}
        for name, values in self._values.items():
            fetched[name] = [_BatchValue(float(t), size, float(n)) for t, size, n in values]

        all_values = defaultdict(list)
        for rank_values in world.gather(fetched):
            for name, values in rank_values.items():
                all_values[name].extend(values)
        return {name: _weighted_mean(values) for name, values in all_values.items()}

    def set_metrics(self, world: World) -> dict[str, float]:
        """Return the values of the metrics of the whole set, which gather from the ranks alone.

        A metric with several values, such as one for each class, gives `name_0`, `name_1`...
        """
        names = list(self._set_metrics)
        if any(rank_names != names for rank_names in world.gather(names)):
            cause = "a metric of the whole set needs a validation example on each rank"
            raise FullKeyError("data.batch_size", cause)

        numbers: dict[str, float] = {}
        for name, metric in self._set_metrics.items():
            if world.size > 1 and not _gathers_from_ranks(metric):
                cause = "would see one rank's examples. Use a torchmetrics metric that syncs"
                raise FullKeyError("task", f"{name} {cause}")
            result = metric.compute()
            results = result if isinstance(result, Mapping) else {name: result}
            for key, value in results.items():
                numbers.update(_as_numbers(key, value))
        return numbers

    def reset(self) -> None:
        """Reset the metrics of the whole set, which the task keeps for the next evaluation."""
        for metric in self._set_metrics.values():
            metric.reset()


def _check_one_value_an_example(name: str, value: Tensor, size: int) -> None:
    if len(value) != size or value.numel() != size:
        raise MetricShapeError(
            "task",
            f"the metric {name} has shape {tuple(value.shape)} for {size} examples. Return "
            "a mean, one value an example, or a torchmetrics metric",
        )


def _weighted_mean(values: Sequence[_BatchValue]) -> float:
    """Return the mean of the batches' means, each weighted by what it counted.

    The counts are taken per example, and relative to the largest. Where every example counts
    the same, each factor is then exactly 1, and the result is the plain mean to the last bit.
    """
    densities = [float(value.counted) / value.examples for value in values]
    highest = max(densities)
    totals = []
    weights = []
    for value, density in zip(values, densities, strict=True):
        if density:  # the mean of a batch that counted nothing is NaN
            factor = density / highest
            totals.append(value.total * factor)
            weights.append(value.examples * factor)
    if not totals:
        return math.nan
    return float(sum(totals) / sum(weights))


def _gathers_from_ranks(metric: object) -> bool:
    if isinstance(metric, nn.ModuleDict):  # torchmetrics' MetricCollection
        return all(_gathers_from_ranks(member) for member in metric.values())
    return isinstance(metric, _MaySync) and metric.sync_on_compute


def _as_numbers(name: str, value: Any) -> dict[str, float]:
    numbers = torch.as_tensor(value).flatten().tolist()
    if len(numbers) == 1:
        return {name: float(numbers[0])}
    return {f"{name}_{index}": float(number) for index, number in enumerate(numbers)}
