"""All that training changes besides the optimizer: the model, and whatever the task holds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from harness.engine.modes import eval_mode, modules_in_eval, persistent_buffers, set_modes
from harness.engine.task import Task
from harness.store.schema import Flags


class ModelAttributes(Protocol):
    """The plain attributes of a model's modules, which its state dict leaves out."""

    def mark_unchanged(self) -> None:
        """Take the present values as those that the model was built with."""

    def changed(self) -> dict[str, Any]:
        """Return those that have changed since the model was built, as `module:attribute`."""

    def restore(self, changed: Mapping[str, Any]) -> None:
        """Make the attributes what they were when `changed()` returned this."""

    def preserve_numbers(self) -> AbstractContextManager[None]:
        """Return a context that puts back the model's numbers and booleans, and nothing else."""

    def undo_counting(self, model: nn.Module) -> AbstractContextManager[None]:
        """Return a context that restores each module of `model` whose numbers change in it."""

    def could_count(self) -> bool:
        """Return whether any module of the user's has a number, which might be a counter."""

    def noting_counters(self) -> AbstractContextManager[None]:
        """Take the numbers that a repeated forward pass changes for counters."""


class TaskState(Protocol):
    """What a task keeps besides modules and parameters. It may differ from rank to rank."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state that the task declares, and its attributes that have changed."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Give the task back what `state_dict` returned."""

    def preserve(self) -> AbstractContextManager[None]:
        """Return a context that undoes every change to this state."""

    def preserve_around_update(self) -> AbstractContextManager[None]:
        """As `preserve`, but each call of the loss sees the changes of those before it."""

    def undo_loss_effects(self) -> AbstractContextManager[None]:
        """Return a context that undoes what calls of `loss` do to this state.

        The task's other methods may keep attributes, such as the best score so far.
        """


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainState:
    """The model and the task, with a name for each parameter that either holds.

    `harness.checks.train_state.inspect_train_state` builds it.
    """

    model: nn.Module
    task: Task
    device: torch.device
    task_modules: nn.Module
    """The task's modules and parameters, as one module."""
    task_prefix: str
    """The first part of their names, as in `task.temperature`."""
    extra_parameters: dict[str, Tensor]
    """Tensors that are trained, and that no module holds."""
    model_attributes: ModelAttributes
    task_state: TaskState
    volatile_weights: Callable[[nn.Module], Iterable[Tensor]]
    """Returns those weights of a module that an evaluation may rewrite."""

    def parameters(self, aliases: bool = False) -> dict[str, Tensor]:
        """Return every parameter by name. With `aliases`, a tied one is under each of its names."""
        named: dict[str, Tensor] = dict(self.model.named_parameters(remove_duplicate=False))
        named.update(self.task_modules.named_parameters(self.task_prefix, remove_duplicate=False))
        named.update(self.extra_parameters)
        if aliases:
            return named
        first_names: dict[Tensor, str] = {}
        for name, parameter in named.items():
            first_names.setdefault(parameter, name)
        return {name: parameter for parameter, name in first_names.items()}

    def buffers(self, model: nn.Module) -> list[Tensor]:
        """Return the buffers that a checkpoint holds of `model` and of the task."""
        buffers = list(persistent_buffers(model).values())
        buffers.extend(persistent_buffers(self.task_modules).values())
        return buffers

    def eval_mode(
        self, model: nn.Module, also_restore: Iterable[Tensor] = ()
    ) -> AbstractContextManager[None]:
        """Return a context in which `model` is in eval mode, and which leaves it as it was."""
        return eval_mode(model, [*also_restore, *self.volatile_weights(model)])

    def task_in_eval_mode(self) -> AbstractContextManager[None]:
        """Return a context in which the task's modules are in eval mode, and which restores them.

        All of their weights are put back, since a loss may move a teacher towards the model.
        """
        return eval_mode(self.task_modules, self.task_modules.parameters())

    def flags(self) -> Flags:
        """Return what is frozen, what is in eval mode, and the attributes that have changed."""
        return Flags(
            frozen=[name for name, p in self.parameters().items() if not p.requires_grad],
            in_eval=modules_in_eval(self.model),
            task_in_eval=modules_in_eval(self.task_modules),
            attributes=self.model_attributes.changed(),
        )

    def set_flags(self, flags: Flags) -> None:
        """Make the model and the task what they were when `flags()` returned this."""
        set_modes(self.model, flags.in_eval)
        set_modes(self.task_modules, flags.task_in_eval)
        self.model_attributes.restore(flags.attributes)
        frozen = set(flags.frozen)
        for name, parameter in self.parameters().items():
            parameter.requires_grad = name not in frozen

    def save_task(self, other_ranks: Sequence[dict[str, Any]] = ()) -> dict[str, Any]:
        """Return a checkpoint's `task`, which leaves out the parts that are empty.

        `other_ranks` is what `task_state.state_dict()` returned on ranks 1 and up.
        """
        saved = self.task_state.state_dict()
        if any(other_ranks):
            saved["other_ranks"] = list(other_ranks)
        modules = self.task_modules.state_dict()
        if modules:
            saved["held"] = modules
        if self.extra_parameters:
            saved["loose"] = {name: p.detach() for name, p in self.extra_parameters.items()}
        return saved

    def load_task(self, saved: Mapping[str, Any], rank: int = 0) -> None:
        """Load a checkpoint's `task`. A rank that the saving run lacked takes rank 0's state."""
        if "held" in saved:
            self.task_modules.load_state_dict(saved["held"])
        for name, value in saved.get("loose", {}).items():
            if name in self.extra_parameters:
                self.extra_parameters[name].detach().copy_(value)
        by_rank = [saved, *saved.get("other_ranks", ())]
        self.task_state.load_state_dict(by_rank[rank] if rank < len(by_rank) else saved)
