"""Save, restore and protect the state of a task, which need not declare it."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.engine.task import Task
from harness.system.copy_on_write import lazy_copies, shares_memory
from harness.system.nested import map_nested
from harness.system.tensors import tensors_equal, to_device

_PLAIN_TYPES = (bool, int, float, str, type(None), Tensor)
_SET_BY_THE_ENGINE = ("engine_step", "training")


class TaskStateTracker:
    """Keeps track of a task's `state_dict`, if it has one, and of its plain attributes.

    Plain attributes are numbers, strings and tensors that are not trained.
    """

    def __init__(
        self, task: Task, extra_parameters: Mapping[str, Tensor], device: torch.device
    ) -> None:
        """`extra_parameters` are the tensors that are trained, and so are saved elsewhere."""
        self._task: Any = task
        self._extra_parameters = extra_parameters
        self._device = device
        self._initial = _copied(self._plain_attributes())
        self._spare_copies = {n: v for n, v in self._initial.items() if isinstance(v, Tensor)}
        """The latest copy of each tensor, which serves again for as long as it is equal."""

    def state_dict(self) -> dict[str, Any]:
        """Return the task's declared state and its changed attributes, where it has any."""
        state = {}
        declared = self._declared_state()
        if declared:
            state["declared"] = declared
        changed = _copied(self._changed_since(self._initial))
        if changed:  # NumPy's numbers can't be loaded from a checkpoint
            state["attributes"] = map_nested(changed, lambda v: v.item(), _is_numpy_number)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Give the task back what `state_dict` returned, on this run's device."""
        attributes = tensors_on(self._device, state.get("attributes", {}))
        for name, value in attributes.items():
            object.__setattr__(self._task, name, value)  # it may be a frozen dataclass
        self._load_declared_state(tensors_on(self._device, state.get("declared")))

    @contextmanager
    def preserve(self) -> Iterator[None]:
        """Undo every change to the task's declared state and plain attributes."""
        with self._preserve_attributes(), self.undo_loss_effects():
            yield

    @contextmanager
    def preserve_around_update(self) -> Iterator[None]:
        """As `preserve`, but each call of `loss` sees the changes of those before it."""
        declared = copy.deepcopy(self._declared_state())
        try:
            with self._preserve_attributes():
                yield
        finally:
            self._load_declared_state(declared)

    @contextmanager
    def undo_loss_effects(self) -> Iterator[None]:
        """Undo changes to the declared state, and what each call of `loss` does to attributes.

        `metrics` may call `loss`, and may keep attributes of its own. To tell the two apart,
        `loss` is wrapped for as long as this lasts.
        """
        declared = copy.deepcopy(self._declared_state())
        attributes = vars(self._task)
        was_instance_attribute = "loss" in attributes
        loss = self._task.loss

        def loss_without_effects(*args: Any, **kwargs: Any) -> Any:
            with self._preserve_attributes():
                return loss(*args, **kwargs)

        attributes["loss"] = loss_without_effects
        try:
            yield
        finally:
            if was_instance_attribute:
                attributes["loss"] = loss
            else:
                del attributes["loss"]
            self._load_declared_state(declared)

    @contextmanager
    def _preserve_attributes(self) -> Iterator[None]:
        """This surrounds each batch of an evaluation, so it copies no unchanged tensor."""
        before = self._plain_attributes()
        existing = set(vars(self._task))
        tensors = {name: value for name, value in before.items() if isinstance(value, Tensor)}
        with lazy_copies(tensors.values()) as copies:
            for name, tensor in tensors.items():
                before[name] = copies[tensor] if tensor in copies else self._spare(name, tensor)
            try:
                yield
            finally:
                for name in self._changed_since(before):
                    if name not in existing:
                        del vars(self._task)[name]
                    elif name in before:
                        restored = _copied({name: before[name]})[name]
                        object.__setattr__(self._task, name, restored)
                before.clear()  # a lazy copy that outlived the block would turn into a real one

    def _spare(self, name: str, tensor: Tensor) -> Tensor:
        """Return a copy of a tensor that can't be copied lazily."""
        spare = self._spare_copies.get(name)
        is_same_kind = spare is not None and spare.dtype == tensor.dtype
        if not is_same_kind or tensor.layout != torch.strided or _differ(tensor, spare):
            self._spare_copies[name] = tensor.detach().clone()
        return self._spare_copies[name]

    def _plain_attributes(self) -> dict[str, Any]:
        """Return each plain attribute. `self.calls += 1` may start from the class's."""
        trained = set(self._extra_parameters.values())
        attributes = _class_attributes(type(self._task)) | vars(self._task)
        plain = {}
        for name, value in attributes.items():
            is_plain = type(value) in _PLAIN_TYPES or _is_numpy_number(value)
            if not is_plain or name in _SET_BY_THE_ENGINE or value in trained:
                continue
            plain[name] = value
        return plain

    def _changed_since(self, before: Mapping[str, Any]) -> dict[str, Any]:
        changed = {}
        for name, value in self._plain_attributes().items():
            if name not in before or _differ(value, before[name]):
                changed[name] = value
        return changed

    def _declared_state(self) -> Any:
        """Return the task's `state_dict()`, or None. That of a module is saved with its weights."""
        task = self._task
        has_methods = hasattr(task, "state_dict") and hasattr(task, "load_state_dict")
        if has_methods and not isinstance(task, nn.Module):
            return task.state_dict()
        return None

    def _load_declared_state(self, state: Any) -> None:
        if state is not None:
            self._task.load_state_dict(state)


def is_elsewhere(value: object, device: torch.device) -> bool:
    """Return whether `value` is a plain tensor on another kind of device."""
    return type(value) is Tensor and value.device.type != device.type


def tensors_on(device: torch.device, value: Any) -> Any:
    """Return a copy of a nested value with its plain tensors on `device`."""

    def move(tensor: Tensor) -> Tensor:
        if tensor.dtype == torch.uint8:  # a generator's state is bytes, and must stay on the CPU
            return tensor
        return to_device(tensor, device)

    return map_nested(value, move, lambda part: is_elsewhere(part, device))


def _class_attributes(task_class: type) -> dict[str, Any]:
    """Return the class attributes to which the class, or one of its bases, gives a plain value."""
    attributes = {}
    for base in task_class.__mro__:
        if base is nn.Module:
            continue
        for name, value in vars(base).items():
            if type(value) in _PLAIN_TYPES and not name.startswith("__"):
                attributes[name] = getattr(task_class, name)
    return attributes


def _copied(attributes: Mapping[str, Any]) -> dict[str, Any]:
    copies = dict(attributes)
    for name, value in attributes.items():
        if isinstance(value, Tensor):
            copies[name] = value.detach().clone()
    return copies


def _is_numpy_number(value: object) -> bool:
    return isinstance(value, np.number | np.bool_)


def _differ(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return not (shares_memory(first, second) or tensors_equal(first, second))
    return type(first) is not type(second) or bool(first != second)
