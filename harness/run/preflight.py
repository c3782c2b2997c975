"""Try the model on one batch, so that what would fail an epoch later is refused now."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from torch import Tensor, nn

from harness.engine.evaluate import score
from harness.engine.layout import batch_norms
from harness.engine.loop import Engine
from harness.errors import FullKeyError, describe, suggest


def preflight(engine: Engine, metrics: Mapping[str, str]) -> None:
    """`metrics` are the ones that settings name, by key."""
    with _norms_over_examples_alone(engine.model) as norms, blamed_on_the_model():
        known = score(
            engine.model, engine.task, engine.feed, "val", engine.trainer, engine.world, batches=1
        )
    for key, name in metrics.items():
        if name not in known:
            raise FullKeyError(key, f"the task has no metric {name}. {suggest(str(name), known)}")
    if any(engine.world.gather(bool(norms))):
        _refuse_a_lone_example(engine)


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
        for module in batch_norms(model.train()):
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
