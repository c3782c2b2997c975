"""Any torch LRScheduler class, replayed into a table."""

from __future__ import annotations

import inspect
from array import array
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from harness.errors import InputError, check_float, describe_error
from harness.schedules.base import Curve, Frame, Rule, Schedule
from harness.schedules.fields import numeric_fields, packed

MAX_REPLAYED = 10**7


@dataclass(frozen=True, kw_only=True)
class Torch(Schedule):
    """The values that `factory(optimizer)` would give, stepped once after each update.

    torch's schedulers derive each rate from the one before, so this one is played once on a dummy
    optimizer, and training reads the table.
    """

    factory: Callable[[Any], Any]

    def define(self, frame: Frame) -> Curve:
        length = frame.clock.total + frame.offset
        if length > MAX_REPLAYED:
            raise InputError("factory", f"is replayed for at most {MAX_REPLAYED:,} updates")
        start = {**frame.optimizer, "lr": frame.peak}
        tables = self._replay(start, length)
        rates = tables.pop("lr")
        # Classes such as CyclicLR overwrite the optimizer's rate: then another gives the same
        # table.
        probe = min(length, 1000)
        other = self._replay({**start, "lr": 2 * frame.peak or 1.0}, probe)["lr"]
        return Curve(
            _lookup(rates),
            fields={
                name: _lookup(table)
                for name, table in tables.items()
                if table.count(start[name]) < length
            },
            absolute=any(other) and other == rates[:probe],
        )

    def _replay(self, start: Mapping[str, float], length: int) -> dict[str, array[float]]:
        import torch
        from torch.optim.lr_scheduler import ReduceLROnPlateau

        class Dummy(torch.optim.Optimizer):
            def step(self, closure: Any = None) -> Any:
                return None

        optimizer = Dummy([torch.zeros(1)], packed(start))
        tables = {name: array("d") for name in start}
        try:
            scheduler = _build(self.factory, optimizer)
            wrapped = getattr(scheduler, "lr_scheduler", scheduler)  # as timm's holds torch's
            if isinstance(wrapped, ReduceLROnPlateau):
                cause = f"{type(scheduler).__name__} needs a metric: use scheduler=plateau"
                raise InputError("factory", cause)
            optimizer.step()
            for k in range(length):
                if hasattr(scheduler, "step_update"):  # timm's heeds one of these two
                    scheduler.step(k)
                    scheduler.step_update(k)
                elif k:
                    scheduler.step()
                values = numeric_fields(optimizer.param_groups[0])
                for name, table in tables.items():
                    table.append(values[name])
        except InputError:
            raise
        except Exception as error:
            raise InputError("factory", describe_error(error)) from error
        for k, rate in enumerate(tables["lr"]):
            if not 0 <= rate < float("inf"):
                check_float(f"factory (its rate at update {k})", rate)
        return tables


def _build(factory: Any, optimizer: Any) -> Any:
    """SequentialLR and ChainedScheduler take `schedulers`, which need the same optimizer."""
    members = factory.keywords.get("schedulers") if isinstance(factory, partial) else None
    if members:
        return factory(optimizer=optimizer, schedulers=[_build(m, optimizer) for m in members])
    # transformers' get_scheduler takes a name first, and timm's factory returns a pair.
    own = inspect.signature(factory).parameters.get("optimizer")
    is_named = own and own.kind is not own.POSITIONAL_ONLY
    made = factory(optimizer=optimizer) if is_named else factory(optimizer)
    return made[0] if isinstance(made, tuple) else made


def _lookup(table: array[float]) -> Rule:
    return lambda k: table[min(k, len(table) - 1)]
