"""The plain attributes of a model's modules, which its state dict leaves out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

_BOOKKEEPING = {*vars(nn.Module())} - {"_buffers"}


class Attributes:
    """Finds the numbers that a hook or a forward pass has changed, such as a dropout rate."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = dict(model.named_modules())
        self._first = {name: _scalars(module) for name, module in self._modules.items()}
        self._caches = {name: _caches(module) for name, module in self._modules.items()}
        self._loaded: set[str] = set()

    def changed(self) -> dict[str, Any]:
        """Not of a module that has built a cache: its numbers describe what is not saved."""
        return {
            f"{name}:{key}": value
            for name, module in self._modules.items()
            for key, value in _scalars(module).items()
            if f"{name}:{key}" in self._loaded
            or (self._first[name].get(key) != value and self._caches[name] == _caches(module))
        }

    def assign(self, changed: Mapping[str, Any]) -> None:
        """A true-or-false attribute is left: it may stand for a setup that has to be done again."""
        first = {
            n: self._first[n.rpartition(":")[0]].get(n.rpartition(":")[2]) for n in self.changed()
        }
        for place, value in (first | dict(changed)).items():
            name, _, key = place.rpartition(":")
            if type(value) in (int, float) and name in self._modules:
                vars(self._modules[name])[key] = value
                self._loaded.add(place)


@contextmanager
def attributes_undisturbed(model: nn.Module) -> Iterator[None]:
    """Put back the flags and numbers of the modules that have built no cache meanwhile."""
    whole = (m for m in model.modules() if not isinstance(m, nn.modules.lazy.LazyModuleMixin))
    before = [(module, _scalars(module), _caches(module)) for module in whole]
    try:
        yield
    finally:
        for module, scalars, caches in before:
            if not type(module).__module__.startswith("torch.") and caches == _caches(module):
                for key in _scalars(module).keys() - scalars.keys():
                    del vars(module)[key]
                vars(module).update(scalars)


def _scalars(module: nn.Module) -> dict[str, Any]:
    items = ((key, value) for key, value in vars(module).items() if key not in _BOOKKEEPING)
    return {
        key: value if type(value) in (bool, int) else float(value)
        for key, value in items
        if type(value) in (bool, int) or isinstance(value, float)
    }


def _caches(module: nn.Module) -> list[object]:
    """Changes when any other attribute or buffer appears, or changes its size."""
    own = {
        k: v
        for k, v in vars(module).items()
        if k not in _BOOKKEEPING and not isinstance(v, int | float)
    }
    own |= own.pop("_buffers") if isinstance(own.get("_buffers"), dict) else {}
    return [
        (
            key,
            getattr(v, "shape", None) or (len(v) if isinstance(v, dict | list | set) else type(v)),
        )
        for key, v in own.items()
    ]
