"""Try the model on one batch, so that what would fail an epoch later is refused now."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from harness.checks.batch_norm import count_norm_values, refuse_lone_example
from harness.checks.batch_split import (
    select_rows,
    warn_if_loss_depends_on_split,
    warn_if_metrics_depend_on_split,
)
from harness.checks.hooks import may_add_metrics
from harness.checks.samples import Sample, Samples
from harness.checks.trial import trial
from harness.engine.feed import scored_sets, validation_sets
from harness.engine.loop import Engine
from harness.engine.losses import named_losses
from harness.engine.precision import autocast
from harness.errors import FullKeyError
from harness.monitor import Monitor
from harness.store.schema import DataInfo
from harness.tasks import Classification

log = logging.getLogger(__name__)

_TRAINING_SAMPLES = 2
_FEWEST_TRAINING_EXAMPLES = 8


def preflight(
    engine: Engine, info: DataInfo, samples: Samples, monitored: Mapping[str, str]
) -> None:
    """Check the loss, score one validation batch, and check what that shows.

    `monitored` gives the metric that each setting names, such as `trainer.monitor`.
    """
    _check_loss(engine, samples)
    with (
        _warn_of_wrong_output_width(engine, info),
        count_norm_values(engine.model) as norm_values,
    ):
        metrics, examples = _score_one_batch(engine, samples)
    if validation_sets(engine.feed):
        _check_monitored_metrics(engine, monitored, metrics)
    if engine.world.any(any(values <= examples for values in norm_values)):
        refuse_lone_example(engine.clock, engine.batch_split, engine.step)


def _score_one_batch(engine: Engine, samples: Samples) -> tuple[dict[str, float], int]:
    """Return the metrics of this rank's first batch to be scored, and its size.

    A run that scores nothing needs no metrics, so its loss is computed in their place.
    """
    splits = scored_sets(engine.feed)
    if not splits:
        sample = samples.validation()
        with (
            suppress(Exception),  # a loss may need gradients or train mode
            trial(engine.train_state),
            autocast(engine.trainer, engine.world.device),
        ):
            engine.task.loss(engine.model, select_rows(sample, slice(None)))
        return {}, sample.size
    try:
        with (
            trial(engine.train_state),
            closing(engine.feed.evaluate(splits[0], engine.batch_split)) as batches,
        ):
            first = list(islice(batches, 1))
            metrics = engine.evaluator.score_batches(engine.model, first)
            return metrics, sum(size for _, size in first)
    except FullKeyError as error:
        if error.key == "model" and _metrics_work_with_gradients(engine, samples):
            raise FullKeyError(
                "task",
                "its loss needs gradients, as a gradient penalty does, and an evaluation computes "
                "none. Put that part of the loss inside `with torch.enable_grad():`, or write a "
                "`metrics(model, batch)` that leaves it out",
            ) from error
        raise


def _metrics_work_with_gradients(engine: Engine, samples: Samples) -> bool:
    """Return whether a few examples can be scored with gradients, and only with them."""
    sample = samples.validation()
    works = {}
    for with_gradients in (False, True):
        works[with_gradients] = False
        with (
            suppress(Exception),
            trial(engine.train_state),
            torch.set_grad_enabled(with_gradients),
            autocast(engine.trainer, engine.world.device),
        ):
            engine.task.metrics(engine.model, select_rows(sample, slice(None)))
            works[with_gradients] = True
    return works[True] and not works[False]


def _check_loss(engine: Engine, samples: Samples) -> None:
    """Check the form of the loss, and that it and the metrics survive splitting a batch."""
    state = engine.train_state
    is_split = bool(engine.trainer.micro_batch_size) or engine.world.size > 1
    validation = samples.validation()
    sample_count = max(_TRAINING_SAMPLES, _FEWEST_TRAINING_EXAMPLES // validation.size)
    training = samples.training()[:sample_count] if is_split else []
    with trial(state), autocast(engine.trainer, engine.world.device):
        _check_what_loss_returns(engine, validation)
        if is_split:
            warn_if_loss_depends_on_split(state, [*training, validation])
        if scored_sets(engine.feed):
            warn_if_metrics_depend_on_split(state, validation)


def _check_what_loss_returns(engine: Engine, sample: Sample) -> None:
    try:
        # On a copy, since a loss may change its batch.
        returned = engine.task.loss(engine.model, select_rows(sample, slice(None)))
    except Exception:  # a loss may need gradients, train mode or a training batch
        return
    named_losses(returned)


def _check_monitored_metrics(
    engine: Engine, monitored: Mapping[str, str], metrics: Mapping[str, float]
) -> None:
    if any(may_add_metrics(hook) for hook in engine.hooks.values()):
        return  # hooks are told only of real evaluations, so the first of those will check
    available = {}
    for split in validation_sets(engine.feed):
        for name, value in metrics.items():
            available[f"{split}_{name}"] = value
    for key, metric in monitored.items():
        Monitor(metric, "").value_in(key, available)


@contextmanager
def _warn_of_wrong_output_width(engine: Engine, info: DataInfo) -> Iterator[None]:
    """Warn if the model, as it is called inside, does not give one score for each class."""
    is_classification = isinstance(engine.task, Classification)
    widths: set[int] = set()

    def note_width(model: nn.Module, inputs: object, output: Any) -> None:
        logits = getattr(output, "logits", output)
        # Only our own task is sure to have the classes second when there are more dimensions.
        if isinstance(logits, Tensor) and (
            logits.ndim == 2 or (logits.ndim > 2 and is_classification)
        ):
            widths.add(logits.shape[1])

    has_classes = info.class_count and (is_classification or info.targets == "classes")
    takes_hooks = not isinstance(engine.model, torch.jit.ScriptModule)
    with ExitStack() as hooks:
        if has_classes and takes_hooks:
            hooks.enter_context(engine.model.register_forward_hook(note_width))
        try:
            yield
        finally:  # also if the batch fails, since this may be why
            is_one_logit = not is_classification and info.class_count == 2 and widths == {1}
            if widths and info.class_count not in widths and not is_one_logit:
                log.warning(
                    "model: gives %s outputs, and the data has %s classes. Change its last layer",
                    f"{min(widths):,}",
                    f"{info.class_count:,}",
                )
