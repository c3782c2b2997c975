"""Find out which of a batch's labels a model that computes its own loss takes a mean over.

The model is called on a few batches while its calls of cross-entropy are recorded. Then each
simple way of getting targets from a batch (which item, shifted or not, which label is padding) is
tried against the recordings.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from harness.engine.findings import TargetSource
from harness.engine.train_state import TrainState
from harness.tasks.targets import batch_items, count_targets, targets_from

_MOST_PADS_TO_TRY = 64
_BATCHES_IF_PADDED = 2
_BATCHES_IF_UNPADDED = 4
"""More are looked at then, since padding may yet turn up."""


@dataclass(frozen=True)
class _Recording:
    """One call of cross-entropy, and the batch that led to it."""

    targets: Tensor
    """Flattened."""
    ignore_index: int
    class_weights: Tensor | None
    is_mean: bool
    """Whether the model's loss is a mean over these targets."""
    candidates: Mapping[Any, Tensor]
    """The batch's tensors of whole numbers, any of which may be the labels."""


class _CrossEntropyRecorder(TorchFunctionMode):
    """Collects the arguments and the value of each cross-entropy that is computed inside it."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[dict[str, Any], Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        value = func(*args, **kwargs)
        if func in (F.cross_entropy, F.nll_loss):
            call = inspect.signature(func).bind(*args, **kwargs)
            call.apply_defaults()
            self.calls.append((call.arguments, value))
        return value


def find_target_source(state: TrainState, batches: Iterable[Any]) -> TargetSource | None:
    """Return where the model's targets come from, or None if its loss is no mean over targets."""
    recordings = _record_batches(state, batches)
    if not recordings or not all(recording.is_mean for recording in recordings):
        return None
    sources = list(_possible_sources(recordings))
    # A model may reorder its targets, as a time-first one does. A match in order is preferred.
    for fits in (_fits_in_order, _fits_in_any_order):
        for source in sources:
            if all(source.key in r.candidates and fits(source, r) for r in recordings):
                return source
    return None


def _record_batches(state: TrainState, batches: Iterable[Any]) -> list[_Recording]:
    """Record batches until enough of them have had real targets."""
    recordings: list[_Recording] = []
    batches_with_targets = 0
    for batch in batches:
        new = _record_batch(state, batch)
        recordings += new
        if not recordings:  # the model computes no cross-entropy
            break
        if any(count_targets(r.targets, ignore_index=r.ignore_index) for r in new):
            batches_with_targets += 1
        is_padded = any((r.targets == r.ignore_index).any() for r in recordings)
        if batches_with_targets >= (_BATCHES_IF_PADDED if is_padded else _BATCHES_IF_UNPADDED):
            break
    return recordings


def _record_batch(state: TrainState, batch: Any) -> list[_Recording]:
    """Record each cross-entropy in a batch's loss, or none if that fails in both modes."""
    model = state.model
    for training in (False, True):  # a detector gives its loss in train mode only
        with suppress(Exception), state.eval_mode(model), _CrossEntropyRecorder() as recorder:
            model.train(training)
            loss: Any = state.task.loss(model, batch)
            return [_record_call(call, value, loss, batch) for call, value in recorder.calls]
    return []


def _record_call(
    arguments: Mapping[str, Any], value: Tensor, loss: Tensor, batch: Any
) -> _Recording:
    """Describe a cross-entropy call that returned `value`, where the model returned `loss`."""
    targets = arguments["target"].flatten()
    ignore_index = arguments["ignore_index"]
    class_weights = arguments["weight"]
    if class_weights is not None:  # the record must not follow the model's own tensor
        class_weights = class_weights.detach().clone()

    is_mean = not targets.is_floating_point()  # class probabilities are no labels to count
    if is_mean and arguments["reduction"] != "mean":  # the model may divide by the count itself
        count = count_targets(targets, class_weights, ignore_index)
        is_mean = not count or math.isclose(value.float().sum() / count, loss, rel_tol=1e-3)

    candidates = {}
    for key, item in batch_items(batch).items():
        if isinstance(item, Tensor) and not item.is_floating_point():
            candidates[key] = item
    return _Recording(targets.long(), ignore_index, class_weights, is_mean, candidates)


def _possible_sources(recordings: Sequence[_Recording]) -> Iterator[TargetSource]:
    """Yield each combination of batch item, padding label and shift, the likeliest first."""
    first = recordings[0]
    targets = set(torch.cat([recording.targets for recording in recordings]).tolist())
    # The inputs may equal the labels in these batches, while the labels of the next are masked.
    # So a key with "label" in its name comes first, and then the later of two items.
    keys = sorted(first.candidates, key=lambda key: "label" in str(key))
    for key in reversed(keys):
        labels: set[int] = set()
        for recording in recordings:
            if key in recording.candidates:
                labels.update(recording.candidates[key].flatten().tolist())
        # A label that never became a target may be one that the model masks.
        possible_pads = sorted(labels - targets - {first.ignore_index})[:_MOST_PADS_TO_TRY]
        shifts = (False, True) if first.candidates[key].ndim > 1 else (False,)
        for pad in (None, *possible_pads):
            for shifted in shifts:
                yield TargetSource(key, shifted, pad, first.ignore_index, first.class_weights)


def _fits_in_order(source: TargetSource, recording: _Recording) -> bool:
    """Return whether `source` turns the batch into exactly the targets that were recorded."""
    targets = targets_from(source, recording.candidates[source.key])
    if torch.equal(targets.flatten(), recording.targets):
        return True
    if not source.shifted:
        return False
    # Some models shift by padding the labels' end, and keep all of their logits.
    padded = F.pad(targets, (0, 1), value=recording.ignore_index)
    return torch.equal(padded.flatten(), recording.targets)


def _fits_in_any_order(source: TargetSource, recording: _Recording) -> bool:
    def sorted_real(targets: Tensor) -> Tensor:
        return targets[targets != recording.ignore_index].sort().values

    targets = targets_from(source, recording.candidates[source.key])
    return torch.equal(sorted_real(targets), sorted_real(recording.targets))
