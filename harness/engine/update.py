"""One optimizer update: micro-batches, mixed precision, ranks and clipping."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn

from harness.engine.direct_step import DirectStep
from harness.engine.protocols import Task
from harness.engine.trainer import Trainer
from harness.engine.world import World
from harness.store.schema import State

_NOTHING = nullcontext()


def autocast(trainer: Trainer, device: torch.device) -> AbstractContextManager[Any]:
    if trainer.precision == "fp32":
        return _NOTHING
    dtype = torch.bfloat16 if trainer.precision == "bf16" else torch.float16
    return cast(AbstractContextManager[Any], torch.autocast(device.type, dtype))


class Updater:
    """Makes an update from its micro-batches. Nothing here reads a value back from the device."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        task: Task,
        trainer: Trainer,
        world: World,
    ) -> None:
        self.optimizer, self.task, self.trainer, self.world = optimizer, task, trainer, world
        self.parameters = list(model.parameters())
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=trainer.precision == "fp16")
        self._one = torch.ones((), device=world.device)
        self._skipped = torch.zeros((), dtype=torch.int64, device=world.device)
        self._bare, self._step = model, DirectStep(optimizer)
        self._wrap()
        if trainer.compile:
            _hold_rates_in_tensors(optimizer, world.device)

    def _wrap(self) -> None:
        model, world = self._bare, self.world
        self._trainable = [parameter.requires_grad for parameter in self.parameters]
        self._unsynced: Any = nullcontext
        if world.size > 1:
            # Looking for unused parameters also stops DDP from regrouping its buckets after the
            # first update, which would make a resumed run round its sums differently.
            model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
            self._unsynced = model.no_sync
        if self.trainer.compile:
            # A CUDA graph reuses its gradient buffers, so it can't accumulate into them.
            whole = world.size == 1 and not self.trainer.micro_batch_size
            mode = "reduce-overhead" if whole and world.device.type == "cuda" else None
            model = cast(nn.Module, torch.compile(model, mode=mode))
        self._model = model

    @property
    def skipped(self) -> int:
        """Updates left out because fp16 gradients overflowed."""
        return int(self._skipped)

    def __call__(self, pieces: Sequence[tuple[Any, float]], record: dict[str, Any]) -> None:
        if self.world.size > 1 and self._trainable != [p.requires_grad for p in self.parameters]:
            self._wrap()  # DDP sums only the gradients that were required when it was built
        for parameter in self.parameters:
            parameter.grad = None
        if self.trainer.compile:
            torch.compiler.cudagraph_mark_step_begin()
        earlier = None
        for piece in pieces[:-1]:
            with self._unsynced():
                earlier = self._backward(*piece, earlier)
        record["loss"] = self._backward(*pieces[-1], earlier)
        if self.trainer.grad_clip or self.trainer.log_grad_norm:
            self._measure_and_clip(record)
        if self.trainer.precision != "fp16":
            self._step()
            return
        scale = self.scaler.scale(self._one)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self._skipped += self.scaler.scale(self._one) < scale

    def _backward(self, batch: Any, weight: float, earlier: Tensor | None) -> Tensor:
        """Add this piece's gradient, and return the loss so far. The ranks' mean is the batch's."""
        with autocast(self.trainer, self.world.device):
            loss = self.task.loss(self._model, batch)
        weight *= self.world.size
        if weight != 1 or self.trainer.compile:  # a graph's own output is overwritten next time
            loss = loss * weight
        (self.scaler.scale(loss) if self.trainer.precision == "fp16" else loss).backward()
        return loss.detach() if earlier is None else earlier + loss.detach()

    def _measure_and_clip(self, record: dict[str, Any]) -> None:
        self.scaler.unscale_(self.optimizer)
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        if self.trainer.log_grad_norm:
            record["grad_norm"] = norm
            record["grad_norm_l1"] = nn.utils.get_total_norm(gradients, 1)
        if self.trainer.grad_clip:
            nn.utils.clip_grads_with_norm_(self.parameters, self.trainer.grad_clip, norm)

    def groups(self) -> list[list[int | None]]:
        places = {parameter: i for i, parameter in enumerate(self.parameters)}
        return [[places.get(p) for p in group["params"]] for group in self.optimizer.param_groups]

    def load_state(self, state: State) -> None:
        """Take the optimizer's moments and counters from `state`. Settings stay as configured."""
        settings = {"lr", "name", *inspect.signature(type(self.optimizer)).parameters} - {"params"}
        configured = [
            {
                key: value
                for key, value in group.items()
                if key in settings or key.endswith("_scale")
            }
            for group in self.optimizer.param_groups
        ]
        saved = state.optimizer
        for places in state.groups[len(configured) :]:  # added by a hook, to unfreeze them
            self.optimizer.add_param_group(
                {"params": [self.parameters[i].requires_grad_() for i in places if i is not None]}
            )
            configured.append({})
        groups = [
            {**old, **new} for old, new in zip(saved["param_groups"], configured, strict=True)
        ]
        self.optimizer.load_state_dict({**saved, "param_groups": groups})
        for group, own in zip(self.optimizer.param_groups, configured, strict=True):
            group.update(own)  # loading copied them, and a tensor rate must stay the same object
        if state.scaler:
            self.scaler.load_state_dict(state.scaler)
        self._skipped.fill_(state.skipped_steps)


def _hold_rates_in_tensors(optimizer: torch.optim.Optimizer, device: torch.device) -> None:
    """A float is a constant to the compiler; a tensor takes a new value without recompiling."""
    for group in optimizer.param_groups:
        if group.get("fused") and not isinstance(group["lr"], Tensor):
            dtype = torch.float64 if device.type == "cpu" else torch.float32
            group["lr"] = torch.tensor(group["lr"], dtype=dtype, device=device)
