"""Describe the user's objects that were passed to `fit`, so that a change in them is noticed.

An object's settings are taken to be the attributes that are named as its constructor's arguments.
What that misses, such as an edited `forward`, is left to the losses that a resume must repeat.
"""

from __future__ import annotations

import inspect
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from harness.checks.ownership import is_defined_in, is_users
from harness.engine.hook import Hook
from harness.engine.task import Task
from harness.errors import join_names
from harness.store.secrets import withhold_secrets, without_secrets

_Facts = dict[str, Any]

_MOST_VALUES_SHOWN = 16
_SHAPE_SUFFIX = ":shape"
_KIND_SUFFIX = ":kind"
_FROZEN_SUFFIX = ":frozen"
_LEFT_OUT = -1
"""The group of a parameter that the optimizer does not hold."""

_MOST_FIELDS = 200
_DEEPEST = 4
_NO_SETTINGS = ("device", "seed")
"""The fields of a config object that are passed over: runs that differ in these are repeats."""

_changed_by_training: dict[int, dict[str, tuple[Any, Any]]] = {}
"""By an object's id: each fact that `fit` has changed, as it was given and as it was left."""


def describe_model(model: nn.Module) -> _Facts:
    """Return a model's own settings, and under `architecture` a line that sums up its layers."""
    facts = _as_given(model, _model_facts(model))
    shapes = [shape for key, shape in facts.items() if key.endswith(_SHAPE_SUFFIX)]
    count = sum(int(np.prod(shape)) for shape in shapes)
    kinds = sorted({kind for key, kind in facts.items() if key.endswith(_KIND_SUFFIX)})
    layers = {key: value for key, value in facts.items() if not key.endswith(_FROZEN_SUFFIX)}
    description = {key[1:]: value for key, value in facts.items() if key.startswith(".")}
    description["architecture"] = (
        f"{count:,} parameters in {join_names(kinds)} ({_checksum(layers)})"
    )
    frozen = {key.removesuffix(_FROZEN_SUFFIX): True for key in facts.keys() - layers.keys()}
    if frozen:
        description["frozen_parameters"] = _sum_up(frozen)
    return description


def describe_optimizer(optimizer: Optimizer, model: nn.Module) -> _Facts:
    """Return which of the parameters an optimizer lacks, and which its later groups hold."""
    groups = _as_given(optimizer, _optimizer_facts(optimizer, model))
    left_out = {name: group for name, group in groups.items() if group == _LEFT_OUT}
    in_later_groups = {name: group for name, group in groups.items() if group > 0}
    description = {}
    if left_out:
        description["left_out"] = _sum_up(left_out)
    if in_later_groups:
        description["in_later_groups"] = _sum_up(in_later_groups)
    return description


def describe_hook(hook: Hook) -> _Facts:
    """Return the settings of a hook of the user's that takes part in training."""
    return _as_given(hook, _hook_facts(hook))


def describe_task(task: Task) -> _Facts:
    """Return a task's settings."""
    return _as_given(task, _task_facts(task))


@contextmanager
def noting_changes(objects: Mapping[str, Any]) -> Iterator[None]:
    """Remember what training changes in a plan's `objects`, such as a dropout rate that is raised.

    A later `fit` of the same objects then describes them as a new process would.
    """
    model = objects["model"]
    optimizer_facts = partial(_optimizer_facts, model=model)
    with ExitStack() as stack:
        stack.enter_context(_noting_changes(model, _model_facts))
        stack.enter_context(_noting_changes(objects["task"], _task_facts))
        stack.enter_context(_noting_changes(objects["optimizer"], optimizer_facts))
        for hook in objects["hooks"].values():
            stack.enter_context(_noting_changes(hook, _hook_facts))
        yield


@contextmanager
def _noting_changes(holder: Any, find_facts: Callable[[Any], _Facts]) -> Iterator[None]:
    given = _as_given(holder, find_facts(holder))
    try:
        yield
    finally:
        left = find_facts(holder)
        changes = {}
        for key in given | left:
            if given.get(key) != left.get(key):
                changes[key] = (given.get(key), left.get(key))
        if id(holder) not in _changed_by_training:
            weakref.finalize(holder, _changed_by_training.pop, id(holder))
        _changed_by_training[id(holder)] = changes


def _as_given(holder: object, facts: _Facts) -> _Facts:
    """Undo in `facts` what an earlier `fit` changed, unless the user has changed it since."""
    undone = dict(facts)
    for key, (given, left) in _changed_by_training.get(id(holder), {}).items():
        if facts.get(key) == left:
            undone[key] = given
    return {key: value for key, value in undone.items() if value is not None}


def _checksum(facts: _Facts) -> str:
    return f"{zlib.crc32(ascii(sorted(facts.items())).encode()):08x}"


def _sum_up(by_parameter: _Facts) -> str:
    """Return a line that names a few of the parameters, and changes with any of them."""
    return f"{join_names(sorted(by_parameter), 3)} ({_checksum(by_parameter)})"


def _model_facts(model: nn.Module) -> _Facts:
    """Return the shapes of the weights, the kinds of the layers, and the modules' settings.

    A library's own modules count only by their weights and their innermost layers, and torch's only
    by the settings that are not the default. So an upgrade of either changes nothing here.
    """
    facts: _Facts = {}
    for name, parameter in model.named_parameters():
        if not nn.parameter.is_lazy(parameter):
            facts[name + _SHAPE_SUFFIX] = list(parameter.shape)
        if not parameter.requires_grad:
            facts[name + _FROZEN_SUFFIX] = True
    for name, module in model.named_modules():
        if next(module.children(), None) is None:
            facts[name + _KIND_SUFFIX] = type(module).__name__
        is_torchs = is_defined_in(type(module), "torch.nn")
        if not (is_torchs or is_users(module)):
            continue
        defaults = _constructor_defaults(type(module))
        for key, value in _settings(module, with_tensors=False).items():
            if not (is_torchs and value == _plain(defaults[key], with_tensors=False)):
                # Only the outermost of the user's modules has settings that are worth showing.
                owner = name or ("" if is_users(module) else "model")
                facts[f"{owner}.{key}"] = value
    return facts


def _task_facts(task: Task) -> _Facts:
    # A task with a state dict may draw its tensors at random, and get them back on resume.
    return _settings(task, with_tensors=not hasattr(task, "state_dict"))


def _optimizer_facts(optimizer: Optimizer, model: nn.Module) -> _Facts:
    """Return the index of the group that holds each of the model's parameters."""
    group_of = {}
    for index, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            group_of[id(parameter)] = index
    return {name: group_of.get(id(p), _LEFT_OUT) for name, p in model.named_parameters()}


def _hook_facts(hook: Hook) -> _Facts:
    """A hook is often given a list or a dict to write into, so those are no settings of it."""
    if hook.reports_only or not is_users(hook):
        return {}
    facts = {}
    for name, value in _settings(hook, with_tensors=False).items():
        if not isinstance(_argument(hook, name), list | dict):
            facts[name] = value
    return facts


def _argument(holder: object, name: str) -> Any:
    """Return the attribute that holds a constructor's argument, or None."""
    attributes = vars(holder)
    return attributes.get(name, attributes.get(f"_{name}"))


def _settings(holder: object, with_tensors: bool) -> _Facts:
    settings = {}
    for name in _constructor_defaults(type(holder)):
        value = _plain(_argument(holder, name), with_tensors)
        if value is not None:
            settings[name] = value
    # A secret may change between calls, so it must not reach the checksum either.
    public = without_secrets(withhold_secrets(settings))
    return {name: value for name, value in public.items() if value is not None}


def _constructor_defaults(kind: type) -> dict[str, Any]:
    """Return the default of each argument that a class, or one of its bases, is built with."""
    defaults: dict[str, Any] = {}
    for base in kind.__mro__:
        constructor = vars(base).get("__init__")
        if inspect.isfunction(constructor):
            for name, argument in inspect.signature(constructor).parameters.items():
                defaults.setdefault(name, argument.default)
    for name in ("self", "device", "training"):  # where it runs is no setting of the model
        defaults.pop(name, None)
    return defaults


def _plain(value: Any, with_tensors: bool, depth: int = 0) -> Any:
    """Return a setting as plain data, or None if it is something else than a setting."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in (bool, int, float, str):
        return value
    if inspect.isroutine(value):
        return getattr(value, "__name__", None)
    if depth > _DEEPEST:  # it may hold itself
        return None
    if isinstance(value, list | tuple) and 0 < len(value) <= _MOST_VALUES_SHOWN:
        items = [_plain(item, with_tensors, depth + 1) for item in value]
        return None if None in items else items
    if with_tensors and isinstance(value, np.ndarray | Tensor):
        return _plain_array(value)
    settings = {}
    for name, item in _config_fields(value).items():
        plain = _plain(item, with_tensors, depth + 1)
        if plain is not None and name not in _NO_SETTINGS:
            settings[name] = plain
    return settings or None


def _config_fields(value: Any) -> dict[str, Any]:
    """Return the fields of a config object, which is a dataclass, a dict or a simple namespace."""
    if isinstance(value, SimpleNamespace):
        value = vars(value)
    elif is_dataclass(value) and is_users(value) and not isinstance(value, type | nn.Module):
        value = {field.name: getattr(value, field.name, None) for field in fields(value)}
    if not isinstance(value, dict) or len(value) > _MOST_FIELDS:
        return {}
    return {name: value[name] for name in sorted(key for key in value if type(key) is str)}


def _plain_array(array: np.ndarray[Any, Any] | Tensor) -> Any:
    if isinstance(array, Tensor):
        if array.requires_grad or array.is_sparse or array.is_complex():
            return None
        array = array.cpu().double().numpy()
    if array.dtype.kind not in "biuf":
        return None
    if array.size <= _MOST_VALUES_SHOWN:
        return array.tolist()
    return f"{array.size:,} values ({zlib.crc32(array.tobytes()):08x})"
