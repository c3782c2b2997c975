"""One optimizer update: gradient accumulation, loss scaling, the ranks' exchange and clipping."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from harness.engine.exchange import GradientExchange
from harness.engine.feed import MicroBatch
from harness.engine.groups import ParameterGroups
from harness.engine.losses import (
    apply_weight,
    loss_weights,
    named_losses,
    set_gradients_aside,
    start_loss_weights,
    zero_gradients_if_empty,
)
from harness.engine.precision import autocast
from harness.engine.records import Record
from harness.engine.skip_step import SkipStep, StepSkipped
from harness.engine.task import Count
from harness.engine.train_state import TrainState
from harness.engine.trainer import Trainer
from harness.engine.world import World
from harness.errors import FullKeyError
from harness.store.schema import State


@dataclass(kw_only=True, eq=False)
class Objective:
    """A loss, and the optimizer that minimises it."""

    loss: Callable[[Any], Any]
    """Takes a batch, and returns what `Task.loss` does."""
    groups: ParameterGroups
    """The optimizer, with its parameters."""
    optimizer_step: Callable[[], None]
    """Does what `optimizer.step()` does, maybe faster."""
    requires_closure: bool = False
    """Whether the optimizer computes all of its gradients through a closure, as L-BFGS does."""
    asks_for_closure: bool = False
    """Whether it uses the gradients and then needs a closure for more, as SAM does. That shows
    only when its first step raises."""
    name: str = ""
    """That of a further optimizer. Its columns end in it, as `loss_critic` does."""
    is_due: Callable[[int], bool] = lambda step: True
    """Takes an update's number, and returns whether a further optimizer steps in it."""
    is_harmless_when_empty: bool = False
    """Whether the loss is sure to have a gradient of 0 on a micro-batch with nothing to count."""


class Step:
    """Makes one update from its micro-batches, for each objective in turn.

    In the common case it reads nothing back from the device, so the host never waits for it.
    """

    def __init__(
        self,
        objectives: Sequence[Objective],
        train_state: TrainState,
        trainer: Trainer,
        world: World,
        exchange: GradientExchange,
        skip: SkipStep | None = None,
    ) -> None:
        """`skip` is given only if some hook looks at gradients, since it costs time."""
        self.objectives = objectives
        self._main, *self._further = objectives
        self.train_state = train_state
        self.trainer = trainer
        self.world = world
        self.exchange = exchange
        self._exchanges = {objective: exchange.for_objective() for objective in objectives}
        self.skip = skip
        self.loss_names = {"loss"}
        """The keys of a record that hold only this rank's part of a loss."""
        self.on_gradient_norm: Callable[[Tensor], None] | None = None
        """While it is set, it is given the norm of each gradient, after the hooks and unclipped."""
        self._is_fp16 = trainer.precision == "fp16"
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=self._is_fp16)
        self._one = torch.ones((), device=world.device)
        self._skipped = torch.zeros((), dtype=torch.int64, device=world.device)

    def __call__(self, step: int, micro_batches: Sequence[MicroBatch], record: Record) -> None:
        """Make update number `step`, and write the losses and gradient norms into `record`."""
        self._prepare_update()
        try:
            self._minimize(self._main, micro_batches, record, self.skip)
        except StepSkipped:
            record["skipped"] = 1
            self._skipped += 1
            if self.scaler.is_enabled():  # it expects an update after each unscaling
                self.scaler.update(self.scaler.get_scale())
            return
        for objective in self._further:
            if objective.is_due(step):
                self._minimize_further(objective, micro_batches, record)
        if self._is_fp16:
            self._update_loss_scale()

    @property
    def skipped_steps(self) -> int:
        """The updates that were left out, by a hook or because fp16 gradients overflowed."""
        return int(self._skipped)

    def gradient_norm(self, groups: ParameterGroups, order: int = 2) -> Tensor:
        """Return the norm of these parameters' gradients, which is the same on every rank."""
        gradients = [p.grad for p in groups.to_clip if p.grad is not None]
        return self.exchange.gradient_norm(gradients, order)

    def measure_loss(self, micro_batches: Sequence[MicroBatch]) -> float:
        """Return the loss that an update on these micro-batches would log. Nothing is updated."""
        self._agree_on_buffers()
        weights = loss_weights(self.train_state.task, micro_batches, self.world)
        parts = []
        for (batch, _), weight in zip(micro_batches, weights, strict=True):
            if self.trainer.compile:
                torch.compiler.cudagraph_mark_step_begin()
            losses = self._weigh(self._forward(self._main, batch), weight)
            parts.append(losses["loss"].detach())
        return self._mean_over_ranks(float(sum(parts)))

    def measure_loss_and_gradient_norm(
        self, micro_batches: Sequence[MicroBatch], record: Record
    ) -> tuple[float, float | None]:
        """Return that loss, and the norm of its gradient as the hooks leave it.

        `record` is written as in an update, since hooks read it, but no optimizer steps. The norm
        is None if a hook would skip the update.
        """
        norms: list[Tensor] = []
        self._prepare_update()
        self.on_gradient_norm = norms.append
        try:
            with suppress(StepSkipped):
                self._compute_gradients(self._main, micro_batches, record, self.skip)
        finally:
            self.on_gradient_norm = None
        loss = self._mean_over_ranks(float(record["loss"]))
        norm = float(norms[0]) if norms else None
        return loss, norm

    def load_state(self, state: State) -> None:
        """Take the loss scale and the count of skipped updates from a saved state."""
        if state.scaler:
            self.scaler.load_state_dict(state.scaler)
        self._skipped.fill_(state.skipped_steps)

    def release(self) -> None:
        """Free what the ranks' exchange holds, now that training has stopped."""
        for exchange in self._exchanges.values():
            exchange.release()

    def _prepare_update(self) -> None:
        for objective in self.objectives:
            objective.groups.refresh()
        for objective in self._further:
            for parameter in objective.groups.owned:
                parameter.grad = None
        self._agree_on_buffers()
        if self.skip:
            self.skip.save_buffers()

    def _mean_over_ranks(self, loss: float) -> float:
        return sum(self.world.gather(loss)) / self.world.size

    def _agree_on_buffers(self) -> None:
        """Give every rank the buffers of rank 0, which are the ones that get saved."""
        if self.world.size > 1:
            self.world.broadcast(self.train_state.buffers(self.train_state.model))

    def _minimize_further(
        self, objective: Objective, micro_batches: Sequence[MicroBatch], record: Record
    ) -> None:
        """Step a further optimizer, and log under its name. Hooks don't see its gradients."""
        logged: Record = {}
        self._minimize(objective, micro_batches, logged, None)
        for name, value in logged.items():
            column = f"{name}_{objective.name}"
            if column in record:
                cause = f"logs {column}, as a part of the main loss or a hook does. Rename one"
                raise FullKeyError(f"optimizers.{objective.name}", cause)
            record[column] = value

    def _minimize(
        self,
        objective: Objective,
        micro_batches: Sequence[MicroBatch],
        record: Record,
        skip: SkipStep | None,
    ) -> None:
        """Compute one objective's gradients, and step its optimizer in the way that it needs."""
        if not objective.requires_closure:
            self._compute_gradients(objective, micro_batches, record, skip)

        if objective.requires_closure or objective.asks_for_closure:
            self._step_with_closure(objective, micro_batches, record, skip)
        elif self._is_fp16:
            self.scaler.step(objective.groups.optimizer)
        else:
            try:
                objective.optimizer_step()
            except (AssertionError, RuntimeError, TypeError, ValueError) as error:
                if "closure" not in str(error).lower():
                    raise
                objective.asks_for_closure = True
                self._step_with_closure(objective, micro_batches, record, skip)

    def _update_loss_scale(self) -> None:
        scale_before = self._loss_scale()
        self.scaler.update()
        # The scaler lowers its scale exactly when it has skipped a step that overflowed.
        self._skipped += self._loss_scale() < scale_before

    def _step_with_closure(
        self,
        objective: Objective,
        micro_batches: Sequence[MicroBatch],
        record: Record,
        skip: SkipStep | None,
    ) -> None:
        def closure() -> Any:
            with torch.enable_grad():
                if "loss" in record:  # only the first gradients are logged, and shown to hooks
                    loss = self._compute_gradients(objective, micro_batches, {}, None)
                else:
                    loss = self._compute_gradients(objective, micro_batches, record, skip)
            return self.world.all_reduce_sum(loss) / self.world.size

        objective.groups.optimizer.step(closure)

    def _compute_gradients(
        self,
        objective: Objective,
        micro_batches: Sequence[MicroBatch],
        record: Record,
        skip: SkipStep | None,
    ) -> Tensor:
        """Leave the whole batch's gradient in `.grad`, and return this rank's part of the loss."""
        groups = objective.groups
        for parameter in groups.owned:
            parameter.grad = None
        if self.trainer.compile:
            torch.compiler.cudagraph_mark_step_begin()

        exchange = self._exchanges[objective]
        exchange.begin(groups.owned)
        if groups.foreign:  # a generator's loss goes through the discriminator, and the reverse
            with set_gradients_aside(groups.foreign):
                losses = self._accumulate_gradients(objective, micro_batches)
        else:
            losses = self._accumulate_gradients(objective, micro_batches)
        if objective.name:
            self.loss_names.update(f"{name}_{objective.name}" for name in losses)
        else:
            self.loss_names.update(losses)
        record.update(losses)

        exchange.finish(groups.owned)
        groups.add_unfrozen_parameters()
        if skip or self.trainer.grad_clip or self.trainer.log_grad_norm or self.on_gradient_norm:
            self._measure_and_clip(groups, record, skip)
        return losses["loss"]

    def _accumulate_gradients(
        self, objective: Objective, micro_batches: Sequence[MicroBatch]
    ) -> dict[str, Tensor]:
        """Make a forward and a backward pass for each micro-batch. Returns the summed losses."""
        wait_for_weights = start_loss_weights(self.train_state.task, micro_batches, self.world)
        weights: Sequence[Count] = ()
        is_whole_batch = len(micro_batches) == 1 and self.world.size == 1
        sums: dict[str, Tensor] = {}
        for index, (batch, share) in enumerate(micro_batches):
            losses = self._forward(objective, batch)
            weights = weights or wait_for_weights()
            weight = weights[index]
            losses = self._weigh(losses, weight)

            if isinstance(weight, Tensor) and share:
                # A weight on the device is never read, so any part of a batch may be empty.
                needs_guard = not (is_whole_batch or objective.is_harmless_when_empty)
            else:
                needs_guard = not (share and weight)
            is_last = index == len(micro_batches) - 1
            if not needs_guard:
                self._backward(objective, losses["loss"], is_last)
            elif losses["loss"].requires_grad:
                receivers = self.exchange.gradient_receivers(objective.groups.owned)
                with zero_gradients_if_empty(weight, receivers):
                    self._backward(objective, losses["loss"], is_last)

            for name, loss in losses.items():
                sums[name] = sums[name] + loss.detach() if name in sums else loss.detach()
        return sums

    def _forward(self, objective: Objective, batch: Any) -> dict[str, Tensor]:
        with autocast(self.trainer, self.world.device):
            return named_losses(objective.loss(batch))

    def _weigh(self, losses: dict[str, Tensor], weight: Count) -> dict[str, Tensor]:
        """Return a micro-batch's losses, times its weight in the batch."""
        # Multiplying also makes a copy. That is needed even at weight 1 for a compiled graph's
        # output, which the next pass overwrites, and for a part, which may be a parameter.
        needs_copy = self.trainer.compile or len(losses) > 1
        if needs_copy or isinstance(weight, Tensor) or weight != 1:
            return {name: apply_weight(loss, weight) for name, loss in losses.items()}
        return losses

    def _backward(self, objective: Objective, loss: Tensor, is_last: bool) -> None:
        if self._is_fp16:
            loss = self.scaler.scale(loss)
        self._exchanges[objective].backward(loss, is_last)

    def _measure_and_clip(
        self, groups: ParameterGroups, record: Record, skip: SkipStep | None
    ) -> None:
        """Log the gradient's norm, show the gradients to hooks, and clip them, in that order."""
        if self._is_fp16:
            self._unscale_gradients(groups)
        norm = None
        if self.trainer.log_grad_norm:
            norm = self.gradient_norm(groups)
            record["grad_norm"] = norm
            record["grad_norm_l1"] = self.gradient_norm(groups, order=1)
        if skip and not self._has_overflowed(groups, record["loss"]):
            skip.ask_hooks()
            norm = None  # a hook may have changed the gradients
        if not (self.on_gradient_norm or self.trainer.grad_clip):
            return
        if norm is None:
            norm = self.gradient_norm(groups)
        if self.on_gradient_norm:
            self.on_gradient_norm(norm)
        if self.trainer.grad_clip:
            nn.utils.clip_grads_with_norm_(groups.to_clip, self.trainer.grad_clip, norm)

    def _unscale_gradients(self, groups: ParameterGroups) -> None:
        self.scaler.unscale_(groups.optimizer)
        for parameter in groups.not_in_optimizer.values():  # these count towards the norm too
            if parameter.grad is not None:
                parameter.grad /= self._loss_scale()

    def _has_overflowed(self, groups: ParameterGroups, loss: Tensor) -> bool:
        """If fp16 overflowed, these are not the true gradients, and the scaler skips the update."""
        if not self._is_fp16:
            return False
        loss_is_finite = self.world.all_reduce_sum(loss).isfinite()
        gradient_is_finite = self.gradient_norm(groups).isfinite()
        return bool(loss_is_finite & ~gradient_is_finite)

    def _loss_scale(self) -> Tensor:
        """Return the scale as a tensor, since `scaler.get_scale()` would wait for the device."""
        return self.scaler.scale(self._one)
