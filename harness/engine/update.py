"""One optimizer update: micro-batches, mixed precision, ranks and clipping."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn

from harness.engine.groups import Groups
from harness.engine.losses import gradients_only_if, named_losses, weighted, weights
from harness.engine.task import Count
from harness.engine.trainer import Trainer
from harness.engine.veto import Veto, Vetoed
from harness.engine.world import World
from harness.optim.direct_step import DirectStep
from harness.store.schema import State
from harness.system.tensors import local_shard

_NOTHING = nullcontext()

Pieces = Sequence[tuple[Any, float]]


def autocast(trainer: Trainer, device: torch.device) -> AbstractContextManager[Any]:
    if trainer.precision == "fp32":
        return _NOTHING
    dtype = torch.bfloat16 if trainer.precision == "bf16" else torch.float16
    return cast(AbstractContextManager[Any], torch.autocast(device.type, dtype))


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


class Updater:
    """Makes an update from its micro-batches. A plain one reads nothing back from the device."""

    def __init__(self, groups: Groups, trainer: Trainer, world: World, veto: Veto | None) -> None:
        """There is a `veto` only if some hook looks at gradients."""
        self.groups, self.trainer, self.world, self.veto = groups, trainer, world, veto
        self.optimizer, self.train_state = groups.optimizer, groups.train_state
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=trainer.precision == "fp16")
        if self.scaler.is_enabled() and world.device.type not in ("cpu", "cuda"):
            # MPS's fused Adam applies an update that has overflowed: have the scaler check first.
            vars(self.optimizer)["_step_supports_amp_scaling"] = False
        self.parts = {"loss"}
        """The names in a record that hold this rank's part of a loss."""
        self._one = torch.ones((), device=world.device)
        self._skipped = torch.zeros((), dtype=torch.int64, device=world.device)
        self._model, self._step = self.train_state.model, DirectStep(self.optimizer)
        self._closure_only, self._closure_too = needs_closure(self.optimizer), False
        if trainer.compile:
            # A CUDA graph reuses its gradient buffers, so it can't accumulate into them.
            whole = world.size == 1 and not trainer.micro_batch_size
            mode = "reduce-overhead" if whole and world.device.type == "cuda" else None
            self._model = cast(nn.Module, torch.compile(self._model, mode=mode))
            _hold_rates_in_tensors(self.optimizer, world.device)

    @property
    def skipped(self) -> int:
        """Updates left out by a hook, or because fp16 gradients overflowed."""
        return int(self._skipped)

    def __call__(self, pieces: Pieces, record: dict[str, Any]) -> None:
        self.groups.refresh()
        if self.world.size > 1:  # the first rank's buffers are the saved ones
            self.world.broadcast(self.train_state.buffers())
        if self.veto:
            self.veto.prepare()
        try:
            self._update(pieces, record)
        except Vetoed:
            record["skipped"] = 1
            self._skipped += 1
            if self.scaler.is_enabled():
                self.scaler.update(self.scaler.get_scale())

    def _update(self, pieces: Pieces, record: dict[str, Any]) -> None:
        if not self._closure_only:
            self._gradients(pieces, record, self.veto)
        if self._closure_only or self._closure_too:
            self._step_with_closure(pieces, record)
        elif self.trainer.precision == "fp16":
            scale = self.scaler.scale(self._one)
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self._skipped += self.scaler.scale(self._one) < scale
        else:
            try:
                self._step()
            except (AssertionError, RuntimeError, TypeError, ValueError) as error:
                if "closure" not in str(error).lower():
                    raise
                self._closure_too = True  # as SAM: it uses the gradient, and then asks for another
                self._step_with_closure(pieces, record)

    def gradient_norm(self, power: int = 2) -> Tensor:
        gradients = [p.grad for p in self.groups.clipped if p.grad is not None]
        if self.train_state.shards:
            own = nn.utils.get_total_norm([*map(local_shard, gradients), self._one * 0], power)
            return self.world.all_reduce_sum(own.float() ** power) ** (1 / power)
        values = [g.coalesce().values() if g.is_sparse else g for g in gradients]
        return nn.utils.get_total_norm(values, power)

    def load_state(self, state: State) -> None:
        self.groups.load(state)
        if state.scaler:
            self.scaler.load_state_dict(state.scaler)
        self._skipped.fill_(state.skipped_steps)

    def _step_with_closure(self, pieces: Pieces, record: dict[str, Any]) -> None:
        def closure() -> Any:
            is_first = "loss" not in record  # only that call is recorded, and shown to hooks
            with torch.enable_grad():
                loss = self._gradients(pieces, *((record, self.veto) if is_first else ({}, None)))
            return self.world.all_reduce_sum(loss) / self.world.size

        self.optimizer.step(closure)

    def _gradients(self, pieces: Pieces, record: dict[str, Any], veto: Veto | None) -> Tensor:
        """Compute the whole batch's gradient. The ranks' mean of what it returns is the loss."""
        for parameter in self.groups.parameters:
            parameter.grad = None
        if self.trainer.compile:
            torch.compiler.cudagraph_mark_step_begin()
        sums: dict[str, Tensor] = {}
        alone = len(pieces) == self.world.size == 1
        for (batch, _), weight in zip(
            pieces, weights(self.train_state.task, pieces, self.world), strict=True
        ):
            for name, value in self._backward(batch, weight, alone).items():
                sums[name] = sums[name] + value if name in sums else value
        self.parts.update(sums)
        record.update(sums)
        if self.world.size > 1 and not self.train_state.shards:
            self.world.average_gradients(self.groups.parameters)
        self.groups.take_in()
        if veto or self.trainer.grad_clip or self.trainer.log_grad_norm:
            self._measure_and_clip(record, veto)
        return sums["loss"]

    def _backward(self, batch: Any, weight: Count, alone: bool) -> dict[str, Tensor]:
        """Add this piece's gradient, and return its part of each loss."""
        with autocast(self.trainer, self.world.device):
            losses = named_losses(self.train_state.task.loss(self._model, batch))
        on_device = isinstance(weight, Tensor)
        # A compiled graph's own output is overwritten next time, and a part may be a parameter.
        if on_device or weight != 1 or self.trainer.compile or len(losses) > 1:
            losses = {name: weighted(value, weight) for name, value in losses.items()}
        loss = losses["loss"]
        may_be_empty = not alone if on_device else not weight
        shards = self.train_state.shards
        receivers = shards.gathered() if shards else self.groups.parameters
        with gradients_only_if(weight, receivers) if may_be_empty else _NOTHING:
            if loss.requires_grad or not may_be_empty:
                (self.scaler.scale(loss) if self.trainer.precision == "fp16" else loss).backward()
        return {name: value.detach() for name, value in losses.items()}

    def _measure_and_clip(self, record: dict[str, Any], veto: Veto | None) -> None:
        clip, norm = self.trainer.grad_clip, None
        if self.trainer.precision == "fp16":
            self.scaler.unscale_(self.optimizer)
            for parameter in self.groups.outside.values():
                if parameter.grad is not None:
                    parameter.grad /= self.scaler.scale(self._one)
        if self.trainer.log_grad_norm:
            norm = record["grad_norm"] = self.gradient_norm()
            record["grad_norm_l1"] = self.gradient_norm(1)
        if veto and not self._has_overflowed(record["loss"]):
            veto.ask()
            norm = None  # a hook may have changed them
        if clip:
            norm = self.gradient_norm() if norm is None else norm
            nn.utils.clip_grads_with_norm_(self.groups.clipped, clip, norm)

    def _has_overflowed(self, loss: Tensor) -> bool:
        """Then these are not the true gradients, and the scaler will skip the update itself."""
        if self.trainer.precision != "fp16":
            return False
        return bool(self.world.all_reduce_sum(loss).isfinite() & ~self.gradient_norm().isfinite())


def _hold_rates_in_tensors(optimizer: torch.optim.Optimizer, device: torch.device) -> None:
    """A float is a constant to the compiler; a tensor takes a new value without recompiling."""
    for group in optimizer.param_groups:
        if group.get("fused") and not isinstance(group["lr"], Tensor):
            dtype = torch.float64 if device.type == "cpu" else torch.float32
            group["lr"] = torch.tensor(group["lr"], dtype=dtype, device=device)
