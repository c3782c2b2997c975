"""Try the model on one batch, so that what would fail an epoch later is refused now."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from harness.engine.evaluate import score
from harness.engine.hook import BuiltIn, Hook, overrides
from harness.engine.layout import batch_norms
from harness.engine.learner import Learner
from harness.engine.loop import Engine
from harness.engine.losses import named_losses
from harness.engine.modes import evaluating
from harness.engine.update import autocast
from harness.errors import FullKeyError, describe, listed
from harness.monitor import Monitor
from harness.run.cutting import check_cutting, rows


def preflight(
    engine: Engine, watched: Mapping[str, str], hooks: Iterable[Hook], batch: Any, size: int
) -> None:
    """`watched` are the metrics that settings name, by key. `batch` holds `size` examples."""
    learner, trainer, world = engine.learner, engine.trainer, engine.world
    with trial(learner), autocast(trainer, world.device):
        before = learner.attributes()
        with suppress(RuntimeError):  # a loss may need gradients, which metrics do without
            named_losses(engine.task.loss(engine.model, rows(batch, size, slice(None))))
        changed = learner.changed_since(before)
        learner.advanced_by_loss = [name for name in changed if before.get(name) is not None]
        if size > 1:
            check_cutting(learner, batch, size, bool(trainer.micro_batch_size) or world.size > 1)
    with (
        _norms_over_examples_alone(engine.model) as norms,
        trial(learner),
        closing(engine.feed.evaluate("val", engine.portion)) as batches,
    ):
        means = score(learner, engine.model, islice(batches, 1), trainer, world)
    # A hook may add a metric, and hooks hear only of real evaluations.
    if not any(overrides(h, "on_eval_end") and not isinstance(h, BuiltIn) for h in hooks):
        for key, name in watched.items():
            Monitor(name, "").among(key, {f"val_{own}": value for own, value in means.items()})
    if any(world.gather(bool(norms))):
        _refuse_a_lone_example(engine)


def materialize(learner: Learner, loss: Callable[[], Tensor]) -> None:
    """Give lazy layers their shapes, before an optimizer or another rank needs them."""

    def lazy() -> list[str]:
        tensors = learner.parameters() | dict(learner.model.named_buffers())
        return [name for name, tensor in tensors.items() if nn.parameter.is_lazy(tensor)]

    for training in (False, True):  # an auxiliary head may run in train mode only
        if lazy():
            with trial(learner):
                learner.model.train(training)
                loss()
    if left := lazy():
        raise FullKeyError(
            "model", f"its lazy {listed(left)} are never used, so they have no shape"
        )


@contextmanager
def trial(learner: Learner) -> Iterator[None]:
    """For calls in eval mode that are no part of the run, and must leave no trace."""
    with (
        blamed_on_the_model(),
        warnings.catch_warnings(action="ignore"),
        learner.task_undisturbed(wholly=True),
        evaluating(learner.model),
        evaluating(learner.held),
        torch.no_grad(),
    ):
        yield


@contextmanager
def blamed_on_the_model() -> Iterator[None]:
    """torch's own message on a wrong shape or type doesn't say where to look."""
    try:
        yield
    except RuntimeError as error:
        raise FullKeyError("model", f"fails on a batch of this data. {describe(error)}") from error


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
    clock, portion = engine.clock, engine.portion
    if not (clock.examples and clock.batch_size):  # a stream
        return
    sizes = {"a batch": min(clock.batch_size, clock.examples)}
    if clock.total >= clock.epoch_length("") and clock.examples % clock.batch_size:
        sizes["an epoch's last batch"] = clock.examples % clock.batch_size
    for which, size in sizes.items():
        cuts = (cut for r in range(portion.ranks) for cut in replace(portion, rank=r).cuts(size))
        if any(cut.stop - cut.start == 1 for cut in cuts):
            split = size > 1 and (portion.micro_batch_size or size) < size
            raise FullKeyError(
                "trainer.micro_batch_size" if split else "data.batch_size",
                f"{which}, {size} of the {clock.examples:,} examples, leaves one alone in a "
                "forward pass, and the model's batch norm needs two. Choose another size",
            )
