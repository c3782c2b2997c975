"""Put a model's layers in the order in which they run, and find its head.

`optimizer.layer_decay` and `hooks=thaw` need this. The order in which a class declares its layers
says nothing about it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from harness.checks.ownership import is_ours
from harness.errors import FullKeyError, InputError
from harness.optim.groups import matching_parameters
from harness.optim.heads import heads
from harness.system.nested import named_leaves

_BLOCK_PREFIX = re.compile(r"(.*?\.)??\d+\.")
"""A parameter's name up to its first number, as `encoder.layer.3.` is."""


class _UseRecorder(TorchFunctionMode):
    """Collects the names of a model's parameters, each time that one goes into a computation."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.uses: list[str] = []
        self._model = model
        self._names: dict[int, str | None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            for _, argument in named_leaves([args, kwargs], ""):
                name = self._name_of(argument) if isinstance(argument, nn.Parameter) else None
                if name:
                    self.uses.append(name)
        return result

    def _name_of(self, parameter: Tensor) -> str | None:
        if id(parameter) not in self._names:  # a sharded model has other tensors during a pass
            self._names[id(parameter)] = None
            self._names.update({id(p): name for name, p in self._model.named_parameters()})
        return self._names[id(parameter)]


def declares_its_order(model: nn.Module) -> bool:
    """Return whether the order is known without a probe: for our own models, and for timm's."""
    return is_ours(type(model)) or hasattr(model, "group_matcher")


def parameter_uses(model: nn.Module, compute_loss: Callable[[], object]) -> list[str]:
    """Return the parameters' names in the order of their uses, or none if those can't be seen."""
    with suppress(Exception), _UseRecorder(model) as recorder:
        compute_loss()
        return list(recorder.uses)
    return []


def stated_head(model: nn.Module, patterns: str | Sequence[str]) -> list[str]:
    """Return the parameters that `optimizer.head` names: by pattern, or by their module's name."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
    aliases = dict(model.named_parameters(remove_duplicate=False))
    modules = dict(model.named_modules(remove_duplicate=False))
    chosen: set[Tensor] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        full_pattern = f"{pattern}.*" if str(pattern) in modules else str(pattern)
        try:
            chosen.update(matching_parameters(full_pattern, names, aliases))
        except InputError as error:
            raise FullKeyError("optimizer.head", error.cause) from error
    return [name for parameter, name in names.items() if parameter in chosen]


def find_head(model: nn.Module, uses: Sequence[str]) -> list[str]:
    """Return the names of the head's parameters. Without `uses`, the declared order decides.

    They are those that peft trains in full, or else those of the layers that the model's library
    names. In any other model they are the last layer's that has a matrix, with whatever follows.
    """
    named = dict(model.named_parameters())
    trained_by_peft = [name for name in named if ".modules_to_save." in name]
    if trained_by_peft:
        return trained_by_peft

    layers = heads(model)
    if not layers and not uses:
        layers = [module for module in model.modules() if list(module.parameters(False))][-1:]
    if layers:
        in_head = {parameter for layer in layers for parameter in layer.parameters()}
        return [name for name, parameter in named.items() if parameter in in_head]

    matrices = [index for index, name in enumerate(uses) if named[name].ndim > 1]
    last_uses = uses[matrices[-1] :] if matrices else uses[-1:]
    last_module = last_uses[0].rpartition(".")[0]
    # A tied matrix has its embedding's name, so its module need not be the output layer.
    return [name for name in named if name in last_uses or name.rpartition(".")[0] == last_module]


def find_layers(model: nn.Module, uses: Sequence[str], stated: Sequence[str]) -> list[list[str]]:
    """Return the names of each layer's parameters, from the input on. `stated` are in the last.

    A timm model names its own layers. In any other, each numbered block is one, and so is each
    stretch of parameters between blocks. Without blocks, each module that has parameters is one.
    """
    if hasattr(model, "group_matcher"):
        layers = _timm_layers(model)
    else:
        layers = _group_by_prefix(_in_running_order(model, uses))
    if not stated or set(stated) <= set(layers[-1]):
        return layers
    others = [[name for name in layer if name not in stated] for layer in layers]
    return [*filter(None, others), list(stated)]


def _in_running_order(model: nn.Module, uses: Sequence[str]) -> list[str]:
    """Sort the parameters by first use. An unused one stays behind the one declared before it."""
    first_uses = {name: place for place, name in enumerate(dict.fromkeys(uses))}
    places = {}
    place = -1
    for name, _ in model.named_parameters():
        place = first_uses.get(name, place)
        places[name] = place
    return sorted(places, key=places.__getitem__)


def _group_by_prefix(names: Sequence[str]) -> list[list[str]]:
    prefixes = {}
    for name in names:
        block = _BLOCK_PREFIX.match(name)
        prefixes[name] = block[0] if block else ""
    if not any(prefixes.values()):
        prefixes = {name: name.rpartition(".")[0] for name in names}
    return [list(layer) for _, layer in groupby(names, key=prefixes.get)]


def _timm_layers(model: Any) -> list[list[str]]:
    from timm.models import group_parameters

    layer_of = group_parameters(model, model.group_matcher(coarse=False), reverse=True)
    top = max(layer_of.values())
    layers: list[list[str]] = [[] for _ in range(top + 1)]
    for name, _ in model.named_parameters():
        layers[layer_of.get(name, top)].append(name)
    return layers
