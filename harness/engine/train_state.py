"""All that training changes besides the optimizer: the model, and whatever the task holds."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.engine.attributes import Attributes
from harness.engine.feed import Sharded
from harness.engine.modes import equal, in_eval, saved_buffers, set_modes
from harness.engine.task import Task
from harness.store.schema import Flags
from harness.system.nested import map_nested, named_leaves
from harness.system.tensors import to_device

_PLAIN = (bool, int, float, str, type(None), Tensor)


class TrainState:
    """Names every parameter and module: the model's as it does, and the task's as `task.<name>`."""

    def __init__(self, model: nn.Module, task: Task, device: torch.device) -> None:
        self.model, self.task, self.device = model, task, device
        self.prefix = "the_task." if hasattr(model, "task") else "task."
        self.loose: dict[str, Tensor] = {}
        """Tensors that are trained, and that no module holds."""
        self.held = task if isinstance(task, nn.Module) else nn.Module()
        """The task's modules and parameters, as one module."""
        self._gather()
        self.numbers = Attributes(model)
        self.shards: Sharded | None = None
        self.other_ranks: list[dict[str, Any]] = []
        """Their `own_state`, gathered for a save."""
        self._at_first = self.attributes()

    def parameters(self, aliases: bool = False) -> dict[str, Tensor]:
        """With `aliases`, a tied parameter comes under each of its names."""
        own = self.model.named_parameters(remove_duplicate=False)
        held = self.held.named_parameters(self.prefix[:-1], remove_duplicate=False)
        named: dict[str, Tensor] = {**dict(own), **dict(held), **self.loose}
        first = {parameter: name for name, parameter in reversed(named.items())}
        return {name: p for name, p in named.items() if aliases or first[p] == name}

    def buffers(self) -> list[Tensor]:
        return [*saved_buffers(self.model).values(), *saved_buffers(self.held).values()]

    def set_step(self, step: int) -> None:
        object.__setattr__(self.task, "engine_step", step)  # it may be a frozen dataclass

    def flags(self) -> Flags:
        frozen = [name for name, p in self.parameters().items() if not p.requires_grad]
        return Flags(frozen, in_eval(self.model), in_eval(self.held), self.numbers.changed())

    def set_flags(self, flags: Flags) -> None:
        set_modes(self.model, flags.in_eval)
        set_modes(self.held, flags.task_in_eval)
        self.numbers.assign(flags.attributes)
        frozen = set(flags.frozen)
        for name, parameter in self.parameters().items():
            parameter.requires_grad = name not in frozen

    def task_state(self) -> dict[str, Any]:
        """What it declares, the modules that it holds, and the attributes that have changed."""
        parts = {
            **self.own_state(),
            "other_ranks": self.other_ranks if any(self.other_ranks) else None,
            "held": self.held.state_dict(),
            "loose": {name: tensor.detach() for name, tensor in self.loose.items()},
        }
        return {name: part for name, part in parts.items() if part}

    def own_state(self) -> dict[str, Any]:
        """The part that may differ from rank to rank."""
        changed = map_nested(self.changed_since(self._at_first), lambda v: v.item(), _is_numpy)
        parts = {"declared": self._declared(), "attributes": changed}
        return {name: part for name, part in parts.items() if part}

    def load_task_state(self, state: Mapping[str, Any], rank: int = 0) -> None:
        if "held" in state:
            self.held.load_state_dict(state["held"])
        for name in self.loose.keys() & state.get("loose", {}).keys():
            self.loose[name].detach().copy_(state["loose"][name])
        others = state.get("other_ranks", ())
        own = others[rank - 1] if 0 < rank <= len(others) else state
        self._assign(self._on_device(own.get("attributes", {})))
        self._declare(self._on_device(own.get("declared")))

    @contextmanager
    def task_undisturbed(self, wholly: bool = False) -> Iterator[None]:
        """Undo what calls of `loss` do to the task or, `wholly`, any change to it.

        Its other methods may keep attributes, such as the best score so far.
        """
        declared, task = copy.deepcopy(self._declared()), vars(self.task)
        loss, shadowed = self.task.loss, "loss" in task

        def traceless(*arguments: Any, **named: Any) -> Any:
            with self._attributes_undisturbed():
                return loss(*arguments, **named)

        with self._attributes_undisturbed() if wholly else nullcontext():
            task["loss"] = traceless
            try:
                yield
            finally:
                task.update(loss=loss) if shadowed else task.pop("loss")
                self._declare(declared)

    @contextmanager
    def _attributes_undisturbed(self) -> Iterator[None]:
        before, there = self.attributes(), set(vars(self.task))
        try:
            yield
        finally:
            for name in self.changed_since(before):
                if name in there and name in before:
                    self._assign({name: before[name]})
                elif name not in there:
                    del vars(self.task)[name]

    def attributes(self) -> dict[str, Any]:
        """A copy of the task's numbers, strings and untrained tensors."""
        trained = set(self.loose.values())
        inherited = {name: getattr(type(self.task), name) for name in _class_values(self.task)}
        return {
            name: value.detach().clone() if isinstance(value, Tensor) else value
            for name, value in (inherited | vars(self.task)).items()
            if name not in ("engine_step", "training")
            and not name.startswith("_harness_")
            and (type(value) in _PLAIN or _is_numpy(value))
            and value not in trained
        }

    def changed_since(self, before: Mapping[str, Any]) -> dict[str, Any]:
        now = self.attributes()
        return {
            name: v for name, v in now.items() if name not in before or _differ(v, before[name])
        }

    def _gather(self) -> None:
        """Find what the task holds, and move it to the device."""
        of_the_model = {*self.model.modules(), *self.model.parameters()}
        internal = vars(nn.Module()) if isinstance(self.task, nn.Module) else {}
        for attribute, value in list(vars(self.task).items()):
            found = [] if attribute in internal else list(named_leaves(value, attribute))
            for name, leaf in found:
                if not isinstance(leaf, nn.Module | Tensor) or leaf in of_the_model:
                    continue
                if isinstance(leaf, nn.Module | nn.Parameter):
                    name = name.replace(".", "_")
                    setattr(self.held, f"{name}_" if hasattr(self.held, name) else name, leaf)
                elif leaf.requires_grad and leaf.is_leaf:
                    leaf.data = leaf.data.to(self.device)
                    self.loose[self.prefix + name] = leaf
            if any(self._is_astray(leaf) for _, leaf in found):
                self._assign({attribute: self._on_device(value)})
        self.held.to(self.device)

    def _is_astray(self, value: object) -> bool:
        return type(value) is Tensor and value.device.type != self.device.type

    def _on_device(self, value: Any) -> Any:
        # Bytes are left alone: they are how a generator's state is stored, on the CPU.
        return map_nested(
            value,
            lambda t: t if t.dtype == torch.uint8 else to_device(t, self.device),
            self._is_astray,
        )

    def _assign(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            object.__setattr__(self.task, name, value)

    def _declared(self) -> Any:
        task: Any = self.task
        declares = hasattr(task, "state_dict") and hasattr(task, "load_state_dict")
        return task.state_dict() if declares and task is not self.held else None

    def _declare(self, state: Any) -> None:
        if state is not None:
            getattr(self.task, "load_state_dict")(state)  # noqa: B009


def _class_values(task: Task) -> set[str]:
    """`self.calls += 1` may start from a class attribute."""
    kinds = (kind for kind in type(task).__mro__ if kind is not nn.Module)
    return {
        n for kind in kinds for n, v in vars(kind).items() if type(v) in _PLAIN and n[:2] != "__"
    }


def _is_numpy(value: object) -> bool:
    return isinstance(value, np.number | np.bool_)


def _differ(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return not equal(a, b)
    return type(a) is not type(b) or bool(a != b)
