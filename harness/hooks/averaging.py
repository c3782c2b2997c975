"""Evaluate averaged weights in place of the training ones.

Both hooks work on a copy of the model, so how often a run is evaluated can't change its training.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, closing, nullcontext
from itertools import islice
from typing import TYPE_CHECKING, Any, NoReturn

from harness.engine.hook import BuiltIn, Hook
from harness.errors import FullKeyError, check_float, check_int, describe_error

if TYPE_CHECKING:
    from torch import Tensor, nn

    from harness.engine.loop import Engine

MAX_REFRESHED = 10**6


class WeightAverage(Hook):
    """An exponential moving average of the weights, with Adam's correction for its start.

    At `decay` 1 it is the plain mean over all updates.
    """

    shareable = True

    def __init__(self, decay: float = 0.99, refresh_batches: int = 20) -> None:
        self.decay = check_float("decay", decay, 0, 1)
        self.refresh_batches = check_int("refresh_batches", refresh_batches, 1, MAX_REFRESHED)
        self._average: list[Tensor] = []
        self._mass = 0.0

    def on_fit_start(self, engine: Engine) -> None:
        self._weights = [
            p for p in engine.model.parameters() if p.is_floating_point() or p.is_complex()
        ]
        self._average = [_precise(weight.to(engine.world.device)) for weight in self._average]
        _check_it_can_be_copied(engine)

    def on_step_end(self, engine: Engine) -> None:
        import torch

        weights = [_precise(parameter.detach()) for parameter in self._weights]
        self._average = self._average or [weight.clone() for weight in weights]
        self._mass = self._mass * self.decay + 1
        torch._foreach_lerp_(self._average, weights, 1 / self._mass)

    def model_to_evaluate(self, engine: Engine, model: nn.Module) -> nn.Module:
        if not self._average:
            return model
        from harness.hooks.clone import clone_model

        (copy,) = clone_model(model)
        inexact = (p for p in copy.parameters() if p.is_floating_point() or p.is_complex())
        for parameter, average in zip(inexact, self._average, strict=True):
            parameter.detach().copy_(average)
        return _with_fresh_statistics(engine, copy, self.refresh_batches)

    def state_dict(self) -> dict[str, Any]:
        return {"average": self._average, "mass": self._mass}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._average, self._mass = list(state["average"]), state["mass"]


class ScheduleFreeWeights(BuiltIn):
    """Keeps a Schedule-Free optimizer in train mode, and evaluates the weights of its eval mode."""

    shareable = True

    def __init__(self, refresh_batches: int = 20) -> None:
        self.refresh_batches = check_int("refresh_batches", refresh_batches, 1, MAX_REFRESHED)

    def on_fit_start(self, engine: Engine) -> None:
        optimizer: Any = engine.optimizer
        if not hasattr(optimizer, "train"):
            raise FullKeyError("hooks.schedule_free", "needs optimizer=schedule_free")
        for name, hook in engine.hooks.items():
            if isinstance(hook, WeightAverage):
                raise FullKeyError(f"hooks.{name}", "schedule_free evaluates an average of its own")
        optimizer.train()
        _check_it_can_be_copied(engine)

    def after_new_groups(self, engine: Engine) -> None:
        optimizer: Any = engine.optimizer
        optimizer.train()  # each group has a mode of its own

    def model_to_evaluate(self, engine: Engine, model: nn.Module) -> nn.Module:
        from harness.hooks.clone import clone_model

        # Switching to eval mode and back loses bits, so the switch is made on a copy.
        copy, optimizer = clone_model(engine.model, engine.optimizer)
        optimizer.eval()
        return _with_fresh_statistics(engine, copy, self.refresh_batches)


def _precise(weight: Tensor) -> Tensor:
    """In half precision, a small step towards a new weight would be rounded away."""
    return weight.float() if weight.element_size() < 4 else weight


def _check_it_can_be_copied(engine: Engine) -> None:
    """Now, and not at the first evaluation. A copy's lambdas would still call the original."""
    import torch

    from harness.engine.modes import evaluating
    from harness.engine.update import autocast
    from harness.hooks.clone import clone_model

    def refuse(cause: str) -> NoReturn:
        raise FullKeyError("model", f"averaged weights are evaluated on a copy, and {cause}")

    try:
        (copy,) = clone_model(engine.model)
    except (TypeError, RuntimeError) as error:
        refuse(f"it can't be copied ({describe_error(error)})")
    weighted = (m for m in engine.model.modules() if [*m.parameters(recurse=False)])
    with ExitStack() as stack, torch.no_grad(), engine.train_state.task_undisturbed(wholly=True):
        for module in weighted:
            cause = "the copy calls the original's layers, as through a lambda. Use a method"
            stack.enter_context(module.register_forward_pre_hook(lambda *_, c=cause: refuse(c)))
        stack.enter_context(
            evaluating(engine.train_state.held, engine.train_state.held.parameters())
        )
        stack.enter_context(autocast(engine.trainer, engine.world.device))
        batches = stack.enter_context(closing(engine.feed.evaluate("val", engine.batch_split)))
        for batch, _ in islice(batches, 1):
            try:
                engine.task.loss(copy.eval(), batch)
            except Exception as error:  # a loss may need gradients, train mode or a training batch
                if isinstance(error, FullKeyError) and error.key == "model":
                    raise


def _with_fresh_statistics(engine: Engine, model: nn.Module, batches: int) -> nn.Module:
    """Batch-norm statistics describe the training weights: measure them again for these."""
    import torch

    from harness.engine.layout import batch_norms
    from harness.engine.modes import evaluating
    from harness.engine.randomness import reseed
    from harness.engine.update import autocast

    norms = batch_norms(model)  # a frozen one keeps what it has
    if not norms:
        return model
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None  # a plain mean over the batches
    reseed(engine.seed, "refresh", device=engine.world.device)
    is_half = any(parameter.element_size() < 4 for parameter in model.parameters())
    with (
        torch.no_grad(),
        autocast(engine.trainer, engine.world.device) if is_half else nullcontext(),
        engine.train_state.task_undisturbed(),
        evaluating(engine.train_state.held, engine.train_state.held.parameters()),
        closing(engine.feed.train(0, None, engine.batch_split)) as updates,
    ):
        for update in islice(updates, batches):
            for batch, _ in update.micro_batches:
                engine.task.loss(model, batch)
    return model
