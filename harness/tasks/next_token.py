"""Language modelling."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from harness.engine.randomness import reseed
from harness.engine.task import Adjusting, Count
from harness.store.schema import DataInfo
from harness.tasks.supervised import Supervised, precise
from harness.tasks.targets import IGNORED, counted, shifted

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class NextToken(Supervised, Adjusting):
    """Cross-entropy in nats a token, and perplexity.

    A batch is (tokens, next tokens), or one tensor of tokens, which is shifted here. So are
    labels that are the tokens themselves, as Hugging Face's are.
    """

    targets = ("tokens",)
    _harness_shifts = False
    _harness_own_data = False
    _harness_picks = False

    @property
    def shifts_labels(self) -> bool:
        return self._harness_shifts

    def adjust_to_data(self, info: DataInfo, on_device: Callable[[Tensor], Tensor]) -> None:
        object.__setattr__(self, "_harness_own_data", info.targets == "tokens")

    def adjust_to_model(self, model: nn.Module, batches: Iterator[Any]) -> None:
        for batch in batches:
            labels = self._target_of(batch)
            if (
                labels is None
                or labels.ndim != 2
                or (self._harness_own_data and not isinstance(batch, Mapping))
            ):
                return
            if counted(labels[:, 1:]) or self._harness_own_data:  # or else there is no telling
                break
        else:
            return
        if not self._harness_own_data:
            vars(self).update(_harness_shifts=self._sees_its_labels(model, batch, labels))
            return
        vars(self).update(_harness_shifts=True)
        # Picking rows would wait for any other device.
        if labels.is_cpu and hasattr(model, "get_output_embeddings"):
            with suppress(RuntimeError, ValueError, AttributeError, IndexError):
                picked, whole = (
                    self._loss_at_targets(model, batch),
                    NextToken.loss(self, model, batch),
                )
                vars(self).update(_harness_picks=math.isclose(picked, whole, rel_tol=0.01))

    def _sees_its_labels(self, model: nn.Module, batch: Any, labels: Tensor) -> bool:
        """Whether they are a copy of an input that the model reads in order, and does not shift."""
        pairs = batch.items() if isinstance(batch, Mapping) else enumerate(batch[:-1])
        inputs = {
            k: v
            for k, v in pairs
            if k != self.target_key and getattr(v, "shape", 0) == labels.shape
        }
        key = next(
            (
                k
                for k, v in inputs.items()
                if _agree(labels, v) and not _agree(labels[:, :-1], v[:, 1:])
            ),
            None,
        )
        if key is None:
            return False
        # Change one token, and see where the output changes.
        row, at = (labels[:, 1:] != IGNORED).nonzero()[0].tolist()
        tokens, at = inputs[key].clone(), max(at, min(1, labels.shape[1] - 2))
        tokens[row, at] = tokens.min() if tokens[row, at] == tokens.max() else tokens.max()
        other = (
            {**batch, key: tokens}
            if isinstance(batch, Mapping)
            else [*batch[:key], tokens, *batch[key + 1 :]]
        )
        outputs = []
        for own in (batch, other):
            reseed("shift", device=labels.device)
            outputs.append(self.predict(model, own)[0][row].float())
        change = (outputs[0] - outputs[1]).abs().amax(1)
        changed = change > 1e-3 * change.max()
        if changed[:at].any():
            log.warning(
                "task: the labels are a copy of an input that the model sees whole, "
                "so it can learn to copy"
            )
        if changed[:at].any() or (changed.any() and not changed[at]):
            return False
        log.info("the labels are the input's tokens, so they are shifted by one")
        return True

    def loss_count(self, batch: Any) -> Count | None:
        labels = batch if isinstance(batch, Tensor) else self._target_of(batch)
        if labels is None:
            return None
        return counted(labels[:, 1:] if self.shifts_labels or labels is batch else labels)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        if isinstance(batch, Tensor):
            batch = batch[:, :-1], batch[:, 1:]
        if self._harness_picks and not hasattr(model, "_orig_mod"):  # it would compile each shape
            return self._loss_at_targets(model, batch)
        logits, target = self.predict(model, batch)
        target = shifted(target) if self.shifts_labels else target
        return F.cross_entropy(self._logits(logits), target.flatten())

    def _logits(self, logits: Tensor) -> Tensor:
        return (precise(logits) if self._harness_own_data else logits).flatten(0, 1)

    def _loss_at_targets(self, model: Any, batch: Any) -> Tensor:
        """The output layer is much of a small model's work, so prompts and padding skip it."""
        target = shifted(batch[self.target_key])
        real = target != IGNORED
        head = model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: inputs[0][real][None]):
            logits, _ = self.predict(model, batch)
        return F.cross_entropy(self._logits(logits), target[real])

    def summarize(self, means: dict[str, float]) -> dict[str, float]:
        return {**means, "perplexity": math.inf if means["loss"] > 700 else math.exp(means["loss"])}


def _agree(labels: Tensor, tokens: Tensor) -> bool:
    real = labels.long() != IGNORED
    return bool(real.any() and (labels == tokens)[real].all())
