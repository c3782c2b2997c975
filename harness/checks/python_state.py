"""Look at the state that the user's objects keep in plain Python, where no state dict sees it.

That is their attributes, and what lies behind those: lists, dicts, tensors, random generators,
the cells of closures, and further objects of the user's. A `Snapshot` puts such state back after
a call that must leave no trace. `digests` describes it, so that a change can be named.
"""

from __future__ import annotations

import inspect
import itertools
import random
import sys
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from types import CellType, FunctionType, GeneratorType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.checks.ownership import TRUSTED_PACKAGES, is_defined_in, is_users
from harness.system.tensors import tensors_equal

TORCH_INTERNALS = set(vars(nn.Module()))
"""The attributes that every module has, such as `training` and `_parameters`."""

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)

# Anything larger is taken for data and not for state, which keeps all of this cheap.
_MOST_ITEMS = 1000
_MOST_ELEMENTS = 2**20
_DEEPEST = 6

_TENSOR_MARK = "tensor:"


def attributes_of(holder: object) -> dict[str, Any]:
    """Return where a module, a task or a hook may keep state, by name.

    Besides its own attributes, that is its buffers that no checkpoint holds, the containers and
    generators in its class's body, and the closures of its methods.
    """
    attributes: dict[str, Any] = {}
    for base in type(holder).__mro__:
        if base is object or is_defined_in(base, *TRUSTED_PACKAGES):
            continue
        for name, value in vars(base).items():
            is_closure = isinstance(value, FunctionType) and value.__closure__
            is_shared = isinstance(value, (dict, list, set, deque, *_GENERATORS))
            if is_closure or (is_shared and not name.startswith("__")):
                attributes.setdefault(name, value)
    attributes.update(getattr(holder, "__dict__", {}))

    if isinstance(holder, nn.Module):
        attributes = {k: v for k, v in attributes.items() if k not in TORCH_INTERNALS}
        for name in sorted(holder._non_persistent_buffers_set):
            attributes[name] = holder._buffers.get(name)
    return attributes


def digests(holder: object) -> dict[str, str]:
    """Return a short text for each of `attributes_of`, which changes when its content does."""
    return {name: _digest(value) for name, value in attributes_of(holder).items()}


def holds_tensors(digest: str) -> bool:
    """Return whether the attribute with this digest has a tensor in it, as a cache would."""
    return digest.startswith(_TENSOR_MARK)


def fits_in_a_snapshot(holder: object) -> bool:
    """Return whether a `Snapshot` would copy all containers and tensors that an object holds."""
    for part in _reachable(attributes_of(holder)):
        if isinstance(part, nn.Module | torch.optim.Optimizer):
            return False
        if isinstance(part, _CONTAINERS) and len(part) > _MOST_ITEMS:
            return False
        is_small = _is_small_tensor(part) or _is_small_array(part)
        if isinstance(part, Tensor | np.ndarray) and not is_small:
            return False
    return True


class Snapshot:
    """The plain state of one object at one moment, which `restore` puts back in place."""

    def __init__(self, holder: object) -> None:
        self._holder = holder
        self._structure = _structure(holder)
        self._restorers: list[Callable[[], None]] = []
        if isinstance(holder, nn.Module):
            self._restorers.append(partial(_restore_dict, holder._buffers, dict(holder._buffers)))
        if hasattr(holder, "__dict__"):
            self._restorers.append(partial(_restore_attributes, holder, dict(vars(holder))))
        roots = [holder] if isinstance(holder, list) else attributes_of(holder).values()
        for root in roots:
            for part in _reachable(root):
                restorer = _restorer(part)
                if restorer:
                    self._restorers.append(restorer)

    def restore(self) -> None:
        """Undo every change since the snapshot was taken.

        A module that has gained layers or parameters is left alone, since those can't be taken
        from an optimizer again, and its attributes may describe them.
        """
        if _structure(self._holder) == self._structure:
            for restore in self._restorers:
                restore()


def _structure(holder: object) -> list[str]:
    if not isinstance(holder, nn.Module):
        return []
    return [*holder._modules.keys(), *holder._parameters.keys()]


def _reachable(value: object, depth: int = 0, seen: set[int] | None = None) -> Iterator[object]:
    """Yield `value` and all that lies behind it, in a fixed order."""
    seen = set() if seen is None else seen
    if not isinstance(value, _SCALARS):
        if id(value) in seen:
            return
        seen.add(id(value))
    yield value
    if depth < _DEEPEST:
        for child in _children(value):
            yield from _reachable(child, depth + 1, seen)


def _children(value: object) -> list[object]:
    if isinstance(value, _CONTAINERS):
        if len(value) > _MOST_ITEMS:
            return []
        if isinstance(value, dict):
            return [*value.keys(), *value.values()]
        if isinstance(value, set | frozenset):  # its order differs from process to process
            return sorted((item for item in value if isinstance(item, _SCALARS)), key=repr)
        return list(value)
    if isinstance(value, FunctionType):
        return list(value.__closure__ or ())
    if isinstance(value, GeneratorType):
        return list(inspect.getgeneratorlocals(value).values())
    if isinstance(value, CellType):
        with suppress(ValueError):  # the cell is empty
            return [value.cell_contents]
        return []
    if _is_plain_object(value):
        return [vars(value)]
    return []


def _is_plain_object(value: object) -> bool:
    """Return whether to look inside: a record, or an object of a class that the user wrote.

    A library's objects, such as loggers and open files, are never entered.
    """
    if isinstance(value, (type, nn.Module, Tensor, *_GENERATORS)) or not hasattr(value, "__dict__"):
        return False
    if not is_users(value):
        return False
    if isinstance(value, SimpleNamespace) or is_dataclass(value):
        return True
    module_name = type(value).__module__
    if module_name.partition(".")[0] in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    return "site-packages" not in file and "dist-packages" not in file


def _is_small_tensor(value: object) -> bool:
    if type(value) is not Tensor or value.layout != torch.strided or value.is_meta:
        return False
    return value.numel() <= _MOST_ELEMENTS and not value.is_inference()


def _is_small_array(value: object) -> bool:
    return type(value) is np.ndarray and value.size <= _MOST_ELEMENTS and value.dtype != object


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.SystemRandom):  # it has none
        return None
    if isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        if state is not None:
            generator.setstate(state)
    else:
        generator.set_state(state)


def _restorer(value: Any) -> Callable[[], None] | None:
    """Return a function that makes `value` what it is now, or None if it can't change."""
    if isinstance(value, dict) and len(value) <= _MOST_ITEMS:
        return partial(_restore_dict, value, dict(value))
    if isinstance(value, list | deque | set) and len(value) <= _MOST_ITEMS:
        return partial(_restore_items, value, list(value))
    if isinstance(value, CellType) and _children(value):
        return partial(setattr, value, "cell_contents", value.cell_contents)
    if isinstance(value, _GENERATORS):
        return partial(_set_generator_state, value, _generator_state(value))
    if _is_small_tensor(value):
        return partial(_restore_tensor, value, value.detach().clone())
    if _is_small_array(value) and value.flags.writeable:
        return partial(np.copyto, value, value.copy())
    return None


def _is_unchanged(items: list[Any], saved: list[Any]) -> bool:
    return len(items) == len(saved) and all(a is b for a, b in zip(items, saved, strict=True))


def _restore_dict(mapping: dict[Any, Any], saved: dict[Any, Any]) -> None:
    if list(mapping) != list(saved) or not _is_unchanged([*mapping.values()], [*saved.values()]):
        mapping.clear()
        for key, value in saved.items():
            mapping[key] = value


def _restore_attributes(holder: object, saved: dict[str, Any]) -> None:
    """A module's mode is left to its own `train()`, which may do more than set the flag."""
    if isinstance(holder, nn.Module):
        saved = {**saved, "training": holder.training}
    _restore_dict(vars(holder), saved)


def _restore_items(container: list[Any] | deque[Any] | set[Any], saved: list[Any]) -> None:
    if _is_unchanged(list(container), saved):
        return
    container.clear()
    if isinstance(container, set):
        container.update(saved)
    else:
        container.extend(saved)


def _restore_tensor(tensor: Tensor, saved: Tensor) -> None:
    if not tensors_equal(tensor, saved):
        tensor.data = saved if tensor.shape != saved.shape else tensor.data.copy_(saved)


def _digest(value: object) -> str:
    checksum = 0
    mark = ""
    for part in _reachable(value):
        checksum = zlib.crc32(_content(part), checksum)
        if isinstance(part, Tensor | np.ndarray) and not isinstance(part, nn.Parameter):
            mark = _TENSOR_MARK
    return f"{mark}{checksum:08x}"


def _content(part: Any) -> bytes:
    """Return bytes for one value by itself, without what lies behind it or where it is stored."""
    if isinstance(part, np.generic):  # a checkpoint gives it back as a plain number
        part = part.item()
    if isinstance(part, (*_SCALARS, itertools.count)):
        return ascii(part).encode()
    if isinstance(part, _GENERATORS):
        state = _generator_state(part)
        return _content(state) if isinstance(state, Tensor) else ascii(state).encode()
    if _is_small_tensor(part) and not part.requires_grad:
        flat = part.cpu().resolve_conj().contiguous().reshape(-1)
        return bytes(flat.view(torch.uint8).numpy().data) if flat.numel() else b""
    if _is_small_array(part):
        return bytes(part.tobytes())
    if isinstance(part, _CONTAINERS):
        return f"{type(part).__name__} {len(part)}".encode()
    return type(part).__name__.encode()
