"""Describe the model and the task that were passed to `fit`, so that a change in them is noticed.

An object's settings are taken to be the attributes that are named as its constructor's arguments.
What that misses, such as an edited `forward`, is left to the losses that a resume must repeat.
"""

from __future__ import annotations

import inspect
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn

from harness.checks.python_state import is_users
from harness.engine.task import Task
from harness.errors import join_names
from harness.store.secrets import withhold_secrets, without_secrets

_Facts = dict[str, Any]

_MOST_VALUES_SHOWN = 16
_SHAPE_SUFFIX = ":shape"
_KIND_SUFFIX = ":kind"

_changed_by_training: dict[int, dict[str, tuple[Any, Any]]] = {}
"""By an object's id: each fact that `fit` has changed, as it was given and as it was left."""


def describe_model(model: nn.Module) -> _Facts:
    """Return a model's own settings, and under `architecture` a line that sums up its layers."""
    facts = _as_given(model, _model_facts(model))
    shapes = [shape for key, shape in facts.items() if key.endswith(_SHAPE_SUFFIX)]
    count = sum(int(np.prod(shape)) for shape in shapes)
    kinds = sorted({kind for key, kind in facts.items() if key.endswith(_KIND_SUFFIX)})
    checksum = zlib.crc32(ascii(sorted(facts.items())).encode())
    description = {key[1:]: value for key, value in facts.items() if key.startswith(".")}
    description["architecture"] = f"{count:,} parameters in {join_names(kinds)} ({checksum:08x})"
    return description


def describe_task(task: Task) -> _Facts:
    """Return a task's settings."""
    return _as_given(task, _task_facts(task))


@contextmanager
def noting_changes(model: nn.Module, task: Task) -> Iterator[None]:
    """Remember what training changes in them, such as a dropout rate that a hook has raised.

    A later `fit` of the same objects then describes them as a new process would.
    """
    with _noting_changes(model, _model_facts), _noting_changes(task, _task_facts):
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


def _model_facts(model: nn.Module) -> _Facts:
    """Return the shapes of the weights, the kinds of the layers, and the modules' settings.

    A library's own modules count only by their weights and their innermost layers, and torch's only
    by the settings that are not the default. So an upgrade of either changes nothing here.
    """
    facts: _Facts = {}
    for name, parameter in model.named_parameters():
        if not nn.parameter.is_lazy(parameter):
            facts[name + _SHAPE_SUFFIX] = list(parameter.shape)
    for name, module in model.named_modules():
        if next(module.children(), None) is None:
            facts[name + _KIND_SUFFIX] = type(module).__name__
        is_torchs = type(module).__module__.startswith("torch.nn.")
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


def _settings(holder: object, with_tensors: bool) -> _Facts:
    attributes = vars(holder)
    settings = {}
    for name in _constructor_defaults(type(holder)):
        value = _plain(attributes.get(name, attributes.get(f"_{name}")), with_tensors)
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


def _plain(value: Any, with_tensors: bool) -> Any:
    """Return a setting as plain data, or None if it is something else than a setting."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) in (bool, int, float, str):
        return value
    if inspect.isroutine(value):
        return getattr(value, "__name__", None)
    if isinstance(value, list | tuple) and 0 < len(value) <= _MOST_VALUES_SHOWN:
        items = [_plain(item, with_tensors) for item in value]
        return None if None in items else items
    if with_tensors and isinstance(value, np.ndarray | Tensor):
        return _plain_array(value)
    return None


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
