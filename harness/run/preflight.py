"""Try the model on one batch, so that what would fail an epoch later is refused now."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from harness.clock.batches import BatchSchedule
from harness.engine.attributes import attributes_undisturbed
from harness.engine.evaluate import score
from harness.engine.feed import validation_sets
from harness.engine.hook import Hook, hears_late, overrides
from harness.engine.layout import batch_norms
from harness.engine.loop import Engine
from harness.engine.losses import named_losses
from harness.engine.modes import evaluating
from harness.engine.train_state import TrainState
from harness.engine.update import autocast
from harness.errors import FullKeyError, describe_error, join_names
from harness.monitor import Monitor
from harness.run.cutting import Sample, check_cutting, rows
from harness.tasks import Classification

log = logging.getLogger(__name__)


def preflight(
    engine: Engine,
    watched: Mapping[str, str],
    hooks: Iterable[Hook],
    validated: Sample,
    trained: Sequence[Sample],
) -> None:
    """`watched` are the metrics that settings name, by key. `trained` is for cut updates."""
    train_state, trainer, world = engine.train_state, engine.trainer, engine.world
    with trial(train_state), autocast(trainer, world.device):
        returned: Any = torch.zeros(())
        with suppress(Exception):  # a loss may need gradients, train mode or a training batch
            returned = engine.task.loss(engine.model, rows(*validated, slice(None)))
        named_losses(returned)
        is_cut = bool(trainer.micro_batch_size) or world.size > 1
        check_cutting(train_state, validated, [*trained, validated] if is_cut else [])
    with (
        _outputs_checked(engine),
        _norms_over_examples_alone(engine.model) as norms,
        trial(train_state),
        closing(engine.feed.evaluate("val", engine.batch_split)) as batches,
    ):
        means = score(train_state, engine.model, islice(batches, 1), trainer, world)
    # A hook may add a metric, and hooks hear only of real evaluations.
    if not any(overrides(h, "on_eval_end") and not hears_late(h) for h in hooks):
        known = {
            f"{split}_{n}": v for split in validation_sets(engine.feed) for n, v in means.items()
        }
        for key, name in watched.items():
            Monitor(name, "").among(key, known)
    if any(world.gather(bool(norms))):
        _refuse_a_lone_example(engine)


def materialize(train_state: TrainState, loss: Callable[[], Tensor]) -> None:
    """Give lazy layers their shapes, before an optimizer or another rank needs them."""

    def lazy() -> list[str]:
        tensors = train_state.parameters() | dict(train_state.model.named_buffers())
        return [name for name, tensor in tensors.items() if nn.parameter.is_lazy(tensor)]

    for training in (False, True):  # an auxiliary head may run in train mode only
        if lazy():
            with trial(train_state):
                train_state.model.train(training)
                loss()
    if left := lazy():
        raise FullKeyError(
            "model", f"its lazy {join_names(left)} are never used, so they have no shape"
        )


@contextmanager
def trial(train_state: TrainState) -> Iterator[None]:
    """For calls in eval mode that are no part of the run, and must leave no trace."""
    with (
        blamed_on_the_model(),
        warnings.catch_warnings(action="ignore"),
        train_state.task_undisturbed(wholly=True),
        # A layer may set itself up from the first batch that it sees.
        attributes_undisturbed(train_state.model),
        evaluating(
            train_state.model, (p for p in train_state.model.parameters() if p.requires_grad)
        ),
        evaluating(train_state.held, train_state.held.parameters()),
        torch.no_grad(),
    ):
        yield


@contextmanager
def blamed_on_the_model() -> Iterator[None]:
    """torch's own message on a wrong shape or type doesn't say where to look."""
    try:
        yield
    except RuntimeError as error:
        if "DTensor" in str(error):
            cause = (
                "can't be used with a loss that reaches the weights other than by calling the "
                f"model, or a model that reaches past a block's call. {describe_error(error)[:300]}"
            )
            raise FullKeyError("trainer.shard", cause) from error
        raise FullKeyError(
            "model", f"fails on a batch of this data. {describe_error(error)}"
        ) from error


@contextmanager
def _outputs_checked(engine: Engine) -> Iterator[None]:
    """Warn if the model's scores are not one for each of the data's classes."""
    info, widths = engine.feed.info, set[int]()
    classes = info.class_count
    is_plain = isinstance(engine.task, Classification)

    def look(model: nn.Module, inputs: object, output: Any) -> None:
        logits = getattr(output, "logits", output)
        if isinstance(logits, Tensor) and (logits.ndim == 2 or (logits.ndim > 2 and is_plain)):
            widths.add(logits.shape[1])

    with ExitStack() as hooks:
        if (
            classes
            and (is_plain or info.targets == "classes")
            and not isinstance(engine.model, torch.jit.ScriptModule)
        ):
            hooks.enter_context(engine.model.register_forward_hook(look))
        try:
            yield
        finally:
            if widths and classes not in widths and (is_plain or (classes, widths) != (2, {1})):
                log.warning(
                    "model: gives %s outputs, and the data has %s classes. Change its last layer",
                    *(f"{min(widths):,}", f"{classes:,}"),
                )


@contextmanager
def _norms_over_examples_alone(model: nn.Module) -> Iterator[list[nn.Module]]:
    """Collects the training batch norms that get one value a channel from each example."""
    found: list[nn.Module] = []

    def look(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and inputs[0].shape[2:].numel() == 1:
            found.append(norm)

    with ExitStack() as hooks:
        for module in batch_norms(model):
            if not isinstance(module, nn.SyncBatchNorm):
                hooks.enter_context(module.register_forward_pre_hook(look))
        yield found


def _refuse_a_lone_example(engine: Engine) -> None:
    clock, batch_split = engine.clock, engine.batch_split
    if not (clock.examples and clock.batch_size):  # a stream
        return
    sizes, pace = {}, BatchSchedule(clock.segments)
    for leg, end in zip(
        pace.segments, [*(leg.step for leg in pace.segments[1:]), clock.total], strict=True
    ):
        first, end = max(leg.step, engine.step), min(end, clock.total)
        if first < end:
            sizes[min(leg.batch_size, clock.examples)] = "a batch"
        for epoch in (pace.epoch(first) + 1, pace.epoch(first) + 2):  # later ones are alike
            if first <= (last := int(leg.step_at(epoch * clock.examples)) - 1) < end:
                places = pace.batch(last).places
                sizes.setdefault(places.stop - places.start, "an epoch's last batch")
    for size, which in sizes.items():
        cuts = (
            cut
            for r in range(batch_split.ranks)
            for cut in replace(batch_split, rank=r).micro_batches(size)
        )
        if any(cut.stop - cut.start == 1 for cut in cuts):
            split = size > 1 and (batch_split.micro_batch_size or size) < size
            raise FullKeyError(
                "trainer.micro_batch_size"
                if split
                else "data.batch_ramp"
                if clock.ramp
                else "data.batch_size",
                f"{which}, {size} of the {clock.examples:,} examples, leaves one alone in a "
                "forward pass, and the model's batch norm needs two. Choose another size",
            )
