"""The schedule that records the values of any torch LRScheduler in a table."""

from __future__ import annotations

import inspect
import math
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from harness.errors import InputError, check_float, describe_error
from harness.schedules.base import Curve, Frame, Rule, Schedule
from harness.schedules.fields import as_param_group, numeric_fields

MAX_REPLAYED = 10**7
_PROBED_UPDATES = 1000  # replayed a second time, to see whether the optimizer's rate matters


@dataclass(frozen=True, kw_only=True)
class Torch(Schedule):
    """Follows any scheduler of torch, timm or transformers, as if stepped after each update.

    `factory(optimizer)` makes the scheduler: `functools.partial(StepLR, step_size=200)` is one.
    torch's schedulers derive each rate from the one before, so it is played once on a dummy
    optimizer, and training reads the recorded values. One that needs a metric is refused.

    >>> from functools import partial
    >>> from torch.optim.lr_scheduler import StepLR
    >>> curve = Torch(factory=partial(StepLR, step_size=2)).bind(4)
    >>> [round(curve(k), 3) for k in range(4)]
    [1.0, 1.0, 0.1, 0.1]
    """

    factory: Callable[[Any], Any]

    def define(self, frame: Frame) -> Curve:
        length = frame.clock.total + frame.offset
        if length > MAX_REPLAYED:
            raise InputError("factory", f"is replayed for at most {MAX_REPLAYED:,} updates")
        settings = {**frame.optimizer, "lr": frame.peak}
        tables = _replay(self.factory, settings, length)
        rates = tables.pop("lr")

        fields = {}
        for name, table in tables.items():
            is_changed = table.count(settings[name]) < length
            if is_changed:
                fields[name] = _table_rule(table)
        absolute = _ignores_optimizer_rate(self.factory, settings, rates)
        return Curve(_table_rule(rates), fields=fields, absolute=absolute)


def _ignores_optimizer_rate(
    factory: Any, settings: Mapping[str, float], rates: array[float]
) -> bool:
    """Return whether another `lr` gives the same rates, as with CyclicLR, which overwrites it."""
    other_lr = 2 * settings["lr"] or 1.0
    length = min(len(rates), _PROBED_UPDATES)
    other_rates = _replay(factory, {**settings, "lr": other_lr}, length)["lr"]
    return any(other_rates) and other_rates == rates[:length]


def _replay(factory: Any, settings: Mapping[str, float], length: int) -> dict[str, array[float]]:
    """Run the scheduler for `length` updates, and return each setting's value at every one."""
    optimizer = _dummy_optimizer(settings)
    tables = {name: array("d") for name in settings}
    try:
        scheduler = _build_scheduler(factory, optimizer)
        _refuse_plateau(scheduler)
        optimizer.step()  # torch warns of a scheduler that is stepped before its optimizer
        is_timm = hasattr(scheduler, "step_update")
        for k in range(length):
            if is_timm:  # it heeds one of these two, depending on whether it counts epochs
                scheduler.step(k)
                scheduler.step_update(k)
            elif k > 0:  # torch's set the values of update 0 as they are built
                scheduler.step()
            values = numeric_fields(optimizer.param_groups[0])
            for name, table in tables.items():
                table.append(values[name])
    except InputError:
        raise
    except Exception as error:
        raise InputError("factory", describe_error(error)) from error

    for k, rate in enumerate(tables["lr"]):
        if not 0 <= rate < math.inf:  # `check_float` words the refusal, but is slow for every rate
            check_float(f"factory (its rate at update {k})", rate)
    return tables


def _dummy_optimizer(settings: Mapping[str, float]) -> Any:
    """Return a torch optimizer that has these settings, and whose `step` does nothing."""
    import torch

    class Dummy(torch.optim.Optimizer):
        def step(self, closure: Any = None) -> Any:
            return None

    return Dummy([torch.zeros(1)], as_param_group(settings))


def _build_scheduler(factory: Any, optimizer: Any) -> Any:
    # SequentialLR and ChainedScheduler take `schedulers`, which need the same optimizer.
    if isinstance(factory, partial) and factory.keywords.get("schedulers"):
        schedulers = [
            _build_scheduler(inner, optimizer) for inner in factory.keywords["schedulers"]
        ]
        return factory(optimizer=optimizer, schedulers=schedulers)

    # By keyword where possible, since transformers' get_scheduler takes a name first.
    parameter = inspect.signature(factory).parameters.get("optimizer")
    if parameter and parameter.kind is not parameter.POSITIONAL_ONLY:
        scheduler = factory(optimizer=optimizer)
    else:
        scheduler = factory(optimizer)
    if isinstance(scheduler, tuple):  # timm's factory returns a pair
        return scheduler[0]
    return scheduler


def _refuse_plateau(scheduler: Any) -> None:
    from torch.optim.lr_scheduler import ReduceLROnPlateau

    unwrapped = getattr(scheduler, "lr_scheduler", scheduler)  # timm's holds one of torch's
    if isinstance(unwrapped, ReduceLROnPlateau):
        cause = f"{type(scheduler).__name__} needs a metric: use scheduler=plateau"
        raise InputError("factory", cause)


def _table_rule(table: array[float]) -> Rule:
    """Return a rule that looks each update up in the table, whose last value holds."""
    return lambda k: table[min(k, len(table) - 1)]
