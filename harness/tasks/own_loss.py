"""For models that compute their own loss."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from harness.engine.protocols import Adjusting, Count
from harness.errors import FullKeyError
from harness.tasks.targets import counted, shifted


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
        labels = _items(batch)[own.key]
        return counted(labels[..., 1:] if own.shifted else labels, own.weight, own.ignored)

    def adjust_to_model(self, model: nn.Module, batch: Any) -> None:
        with _Watch() as watch:
            self.loss(model, batch)
        found = {_source(call, _items(batch)) for call in watch.calls}
        object.__setattr__(self, "_harness_targets", found.pop() if len(found) == 1 else None)


@dataclass(frozen=True)
class _Targets:
    """Where in a batch a cross-entropy's targets come from."""

    key: Any
    shifted: bool
    """As in a causal model, whose first label is never a target."""
    ignored: int
    weight: Tensor | None


class _Watch(TorchFunctionMode):
    """Collects the arguments of each cross-entropy."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[dict[str, Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.cross_entropy, F.nll_loss):
            call = inspect.signature(func).bind(*args, **(kwargs or {}))
            call.apply_defaults()
            self.calls.append(call.arguments)
        return func(*args, **(kwargs or {}))


def _items(batch: Any) -> Mapping[Any, Any]:
    if isinstance(batch, Mapping):
        return batch
    return dict(enumerate(batch if isinstance(batch, tuple | list) else [batch]))


def _source(call: Mapping[str, Any], items: Mapping[Any, Any]) -> _Targets | None:
    target, ignored = call["target"].flatten(), call["ignore_index"]
    if call["reduction"] != "mean" or target.is_floating_point():
        return None
    # Labels may equal the inputs in this batch, and be masked in the next.
    for key in sorted(items, key=lambda key: "label" in str(key))[::-1]:
        labels = items[key]
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            continue
        forms = [(False, labels), (False, labels[labels != ignored])]
        if labels.ndim > 1:
            forms[1:1] = [(True, labels[..., 1:]), (True, shifted(labels, ignored))]
        for is_shifted, form in forms:
            if torch.equal(form.flatten().long(), target.long()):
                return _Targets(key, is_shifted, ignored, call["weight"])
    return None
