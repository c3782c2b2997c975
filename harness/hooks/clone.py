"""Copy a model that is in the middle of training, to evaluate other weights in the copy."""

from __future__ import annotations

import copy
from collections.abc import Generator
from contextlib import ExitStack, closing, nullcontext
from itertools import islice
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from harness.engine.feed import scored_sets
from harness.engine.loop import Engine
from harness.engine.modes import training_batch_norms
from harness.engine.precision import autocast
from harness.engine.randomness import reseed
from harness.errors import FullKeyError, describe_error
from harness.system.copy_on_write import is_unwritten, lazy_copy


def clone_model(model: nn.Module, optimizer: Any = None) -> tuple[nn.Module, Any]:
    """Return deep copies of the model and the optimizer, which share their parameters.

    The frozen weights under an adapter take no further memory, until one is written to.
    """
    memo = {}
    for parameter in model.parameters():
        if is_unwritten(parameter):
            memo[id(parameter)] = nn.Parameter(lazy_copy(parameter), parameter.requires_grad)
    try:
        with DetachComputedTensors():
            return copy.deepcopy((model, optimizer), memo)
    except (TypeError, RuntimeError) as error:
        raise _refusal(f"it can't be copied ({describe_error(error)})") from error


class DetachComputedTensors(TorchFunctionMode):
    """In this context `deepcopy` detaches each tensor that has a graph, where it would refuse it.

    `weight_norm` and pruning leave such tensors, and so does a model that keeps its last posterior.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def check_can_clone(engine: Engine) -> None:
    """Refuse now, and not at the first evaluation, a model whose copy would not stand alone."""
    clone, _ = clone_model(engine.model)

    def refuse_call(*hook_arguments: object) -> NoReturn:
        raise _refusal("the copy calls the original's layers, as through a lambda. Use a method")

    state = engine.train_state
    with (
        torch.no_grad(),
        state.task_state.preserve(),
        state.task_in_eval_mode(),
        autocast(engine.trainer, engine.world.device),
        closing(_batches_to_try(engine)) as batches,
        ExitStack() as hooks,
    ):
        for module in engine.model.modules():
            if list(module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_pre_hook(refuse_call))
        for batch, _ in islice(batches, 1):  # a rank may have no batch at all
            try:
                engine.task.loss(clone.eval(), batch)
            except Exception as error:  # a loss may need gradients, train mode or a training batch
                if isinstance(error, FullKeyError) and error.key == "model":
                    raise


def _batches_to_try(engine: Engine) -> Generator[tuple[Any, float], None, None]:
    """Yield validation batches or, if nothing is scored, the first update's micro-batches."""
    splits = scored_sets(engine.feed)
    if splits:
        yield from engine.feed.evaluate(splits[0], engine.batch_split)
        return
    with closing(engine.feed.train(0, None, engine.batch_split)) as updates:
        yield from next(updates).micro_batches


def refresh_batch_norms(engine: Engine, clone: nn.Module, batches: int) -> None:
    """Measure a copy's batch-norm statistics again, since they describe the training weights.

    They become plain means over the run's first `batches` batches. A frozen norm keeps its own.
    """
    norms = training_batch_norms(clone)
    if not norms:
        return
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None

    device = engine.world.device
    reseed(engine.seed, "refresh", device=device)
    # Full precision gives better statistics, but half weights may not run without autocast.
    has_half_weights = any(parameter.element_size() < 4 for parameter in clone.parameters())
    with (
        torch.no_grad(),
        autocast(engine.trainer, device) if has_half_weights else nullcontext(),
        engine.train_state.task_state.undo_loss_effects(),
        engine.train_state.task_in_eval_mode(),
        closing(engine.feed.train(0, None, engine.batch_split)) as updates,
    ):
        for update in islice(updates, batches):
            for batch, _ in update.micro_batches:
                engine.task.loss(clone, batch)


def _refusal(cause: str) -> FullKeyError:
    return FullKeyError("model", f"averaged weights are evaluated on a copy, and {cause}")
