"""For models that compute their own loss."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from harness.engine.modes import evaluating
from harness.engine.task import Adjusting, Count
from harness.errors import FullKeyError
from harness.tasks.targets import counted

_MOST_PADS = 64


class OwnLoss(Adjusting):
    """Calls `model(**batch)` or `model(*batch)`, which returns the loss or something with one.

    To count targets as the model does, it watches which of them reach the cross-entropy.
    """

    _harness_targets: _Targets | None = None

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        if isinstance(batch, Mapping):
            output = model(**batch)
        else:
            output = model(*batch) if isinstance(batch, tuple | list) else model(batch)
        if isinstance(output, Mapping):
            loss = output.get("loss")
        else:
            loss = getattr(output, "loss", output[0] if isinstance(output, tuple) else output)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise FullKeyError("task", "own_loss needs the model to return its loss, as one number")
        return loss

    def loss_count(self, batch: Any) -> Count | None:
        if (own := self._harness_targets) is None:
            return None
        if (labels := _items(batch).get(own.key)) is None:  # a validation batch may differ
            return None
        return counted(own.of(labels), own.weight, own.ignored)

    def adjust_to_model(self, model: nn.Module, batches: Iterator[Any]) -> None:
        seen: list[_Seen] = []
        telling = 0
        for batch in batches:
            calls = self._watched(model, batch)
            seen += calls
            telling += any(counted(call.target, None, call.ignored) for call in calls)
            is_padded = any((call.target == call.ignored).any() for call in seen)
            if not seen or telling >= (2 if is_padded else 4):
                break
        if seen and all(call.is_mean for call in seen):
            vars(self).update(_harness_targets=_source(seen))

    def _watched(self, model: nn.Module, batch: Any) -> list[_Seen]:
        for training in (False, True):  # a detector gives its loss in train mode only
            with suppress(Exception), evaluating(model), _Watch() as watch:
                model.train(training)
                loss = self.loss(model, batch)
                return [_Seen.of(call, value, loss, _items(batch)) for call, value in watch.calls]
        return []


@dataclass(frozen=True)
class _Targets:
    """Where in a batch a cross-entropy's targets come from."""

    key: Any
    shifted: bool
    """As in a causal model, whose first label is never a target."""
    pad: int | None
    """A label that the model masks by itself."""
    ignored: int
    weight: Tensor | None

    def of(self, labels: Tensor) -> Tensor:
        labels = (labels[..., 1:] if self.shifted else labels).long()
        return labels if self.pad is None else labels.masked_fill(labels == self.pad, self.ignored)


@dataclass(frozen=True)
class _Seen:
    """One cross-entropy, with the batch's whole numbers."""

    target: Tensor
    ignored: int
    weight: Tensor | None
    is_mean: bool
    items: Mapping[Any, Tensor]

    @classmethod
    def of(
        cls, call: Mapping[str, Any], value: Tensor, loss: Tensor, items: Mapping[Any, Any]
    ) -> _Seen:
        target, ignored, weight = call["target"].flatten(), call["ignore_index"], call["weight"]
        is_mean = not target.is_floating_point()
        if is_mean and call["reduction"] != "mean":  # the model may divide by the count itself
            count = counted(target, weight, ignored)
            is_mean = not count or math.isclose(value.float().sum() / count, loss, rel_tol=1e-3)
        whole = {
            k: v for k, v in items.items() if isinstance(v, Tensor) and not v.is_floating_point()
        }
        return cls(target.long(), ignored, weight, is_mean, whole)

    def fits(self, source: _Targets, in_place: bool) -> bool:
        if source.key not in self.items:
            return False
        own = source.of(self.items[source.key])
        if in_place:
            forms = [own, *[F.pad(own, (0, 1), value=self.ignored)] * source.shifted]
            return any(torch.equal(form.flatten(), self.target) for form in forms)
        return torch.equal(*(t[t != self.ignored].sort().values for t in (own, self.target)))


class _Watch(TorchFunctionMode):
    """Collects the arguments and the value of each cross-entropy."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[dict[str, Any], Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        value = func(*args, **(kwargs or {}))
        if func in (F.cross_entropy, F.nll_loss):
            call = inspect.signature(func).bind(*args, **(kwargs or {}))
            call.apply_defaults()
            self.calls.append((call.arguments, value))
        return value


def _items(batch: Any) -> Mapping[Any, Any]:
    if isinstance(batch, Mapping):
        return batch
    return dict(enumerate(batch if isinstance(batch, tuple | list) else [batch]))


def _source(seen: Sequence[_Seen]) -> _Targets | None:
    """The plainest account of all the targets that were seen."""
    first, sources = seen[0], []
    targets = set(torch.cat([call.target for call in seen]).tolist())
    # Labels may equal the inputs in these batches, and be masked in the next.
    for key in sorted(first.items, key=lambda key: "label" in str(key))[::-1]:
        labels = {
            v for call in seen if key in call.items for v in call.items[key].flatten().tolist()
        }
        pads = [None, *sorted(labels - targets - {first.ignored})[:_MOST_PADS]]
        shifts = (False, True) if first.items[key].ndim > 1 else (False,)
        sources += [
            _Targets(key, s, pad, first.ignored, first.weight) for pad in pads for s in shifts
        ]
    fitting = (
        s
        for in_place in (True, False)
        for s in sources
        if all(call.fits(s, in_place) for call in seen)
    )
    return next(fitting, None)
