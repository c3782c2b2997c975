"""Find the plain attributes of a model's modules that change, such as a dropout rate.

A state dict leaves them out, so a resume would lose them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin

from harness.checks.ownership import is_users
from harness.checks.python_state import TORCH_INTERNALS, Snapshot


class ModelAttributeTracker:
    """Compares the modules' numbers and booleans with those that they had at first.

    An attribute is known by its place, `module:attribute`, as in `blocks.0.dropout:p`.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._restored: set[str] = set()
        self._counters: set[str] = set()
        self.mark_unchanged()

    def mark_unchanged(self) -> None:
        """Take the present values as those that the model was built with."""
        self._modules = dict(self._model.named_modules())
        self._initial = {name: _scalars(module) for name, module in self._modules.items()}
        self._outlines = {name: _outline(module) for name, module in self._modules.items()}

    def changed(self) -> dict[str, Any]:
        """Return the attributes that have changed, or were restored, by their places.

        Of a module that has built a cache, only the counters are returned. Its other numbers may
        describe that cache, such as the length of a table, and the cache is not saved.
        """
        changed = {}
        for name, module in self._modules.items():
            for key, value in _scalars(module).items():
                place = f"{name}:{key}"
                differs = self._initial[name].get(key) != value
                if place in self._restored or (differs and not self._may_describe_cache(place)):
                    changed[place] = value
        return changed

    @contextmanager
    def noting_counters(self) -> Iterator[None]:
        """Take each number that changes meanwhile for a counter, unless a cache grows beside it.

        Use it around a forward pass on the same batch as the pass before, which built the caches.
        """
        before = {name: (_scalars(m), _outline(m)) for name, m in self._modules.items()}
        yield
        for name, (scalars, outline) in before.items():
            module = self._modules[name]
            if _outline(module) != outline:
                continue
            for key, value in _scalars(module).items():
                if scalars.get(key) != value:
                    self._counters.add(f"{name}:{key}")

    def could_count(self) -> bool:
        """Return whether any module of the user's has a number, which might be a counter."""
        return any(_scalars(module) for module in _users_modules(self._model))

    def restore(self, changed: Mapping[str, Any]) -> None:
        """Set the numbers in `changed`, and put any others back to their initial values.

        A boolean is left as it is, since it may stand for a setup that has to be done again.
        """
        values = {}
        for place in self.changed():
            name, key = split_place(place)
            values[place] = self._initial[name].get(key)
        values.update(changed)

        for place, value in values.items():
            name, key = split_place(place)
            if type(value) in (int, float) and name in self._modules:
                vars(self._modules[name])[key] = value
                self._restored.add(place)

    @contextmanager
    def preserve_numbers(self) -> Iterator[None]:
        """On exit, restore the number and boolean attributes of the user's modules.

        A module that built a cache meanwhile gets back only its counters, as from a checkpoint.
        """
        before = [(m, _scalars(m), _outline(m)) for m in _users_modules(self._model)]
        counts = []
        for name, key in map(split_place, self._counters):
            if name in self._modules and key in vars(self._modules[name]):
                attributes = vars(self._modules[name])
                counts.append((attributes, key, attributes[key]))
        try:
            yield
        finally:
            for attributes, key, count in counts:
                attributes[key] = count
            for module, scalars, outline in before:
                if _outline(module) == outline:
                    for new_key in _scalars(module).keys() - scalars.keys():
                        del vars(module)[new_key]
                    vars(module).update(scalars)

    @contextmanager
    def undo_counting(self, model: nn.Module) -> Iterator[None]:
        """On exit, restore each user module in which a number changed, such as a call counter.

        All of its plain state is put back, so that a number and the table that it describes stay
        in step. Other modules keep what they have noted, which a hook may want to read.
        """
        before = [(module, _scalars(module), Snapshot(module)) for module in _users_modules(model)]
        try:
            yield
        finally:
            for module, scalars, snapshot in before:
                if _scalars(module) != scalars:
                    snapshot.restore()

    def _may_describe_cache(self, place: str) -> bool:
        return place not in self._counters and self._has_built_cache(split_place(place)[0])

    def _has_built_cache(self, name: str) -> bool:
        return _outline(self._modules[name]) != self._outlines[name]


def split_place(place: str) -> tuple[str, str]:
    """Return the module's name and the attribute's, from `module:attribute`."""
    name, _, key = place.rpartition(":")
    return name, key


def _users_modules(model: nn.Module) -> list[nn.Module]:
    """Return the modules whose classes don't come from torch or a like library.

    A lazy module is left out, since its first forward pass is meant to set its sizes.
    """
    modules = [module for module in model.modules() if is_users(module)]
    return [module for module in modules if not isinstance(module, LazyModuleMixin)]


def _scalars(module: nn.Module) -> dict[str, Any]:
    scalars: dict[str, Any] = {}
    for key, value in vars(module).items():
        if key in TORCH_INTERNALS:
            continue
        if type(value) in (bool, int):
            scalars[key] = value
        elif isinstance(value, float):
            scalars[key] = float(value)  # NumPy's floats can't be loaded from a checkpoint
    return scalars


def _outline(module: nn.Module) -> list[tuple[str, object]]:
    """Return the names and sizes of a module's buffers, and of its attributes that are no numbers.

    If this changes, the module is taken to have built a cache.
    """
    attributes = {}
    for key, value in vars(module).items():
        if key not in TORCH_INTERNALS and not isinstance(value, int | float):
            attributes[key] = value
    buffers = vars(module).get("_buffers")
    if isinstance(buffers, dict):  # a scripted module's are something else
        attributes.update(buffers)
    return [(key, _size_or_type(value)) for key, value in attributes.items()]


def _size_or_type(value: object) -> object:
    shape = getattr(value, "shape", None)
    if shape:
        return shape
    if isinstance(value, dict | list | set):
        return len(value)
    return type(value)
