"""These functions call the `_target_`s of a plain config, and name the key of what goes wrong."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, TypeVar

from harness.config.suggestions import unknown_key
from harness.errors import InputError, as_input_error, check_type, describe_error, suggest
from harness.store.schema import REPORTS_ONLY

T = TypeVar("T")
Parameters = Mapping[str, inspect.Parameter]

# The keys of a node that are not arguments of its target.
_RESERVED_KEYS = ("_target_", "_partial_", "_args_", "_recursive_", "_convert_", REPORTS_ONLY)


def locate_target(node: Any, key: str) -> Callable[..., Any]:
    """Import the class or function that a node's `_target_` names. `key` is the node's place."""
    name = node.get("_target_") if isinstance(node, Mapping) else None
    if not isinstance(name, str):
        raise InputError(f"{key}._target_", "is required: the dotted name of a class or function")
    if name.startswith(("harness.", "torch.")):
        return _import_library_target(name, key)
    return _import_target(name, key)


@cache
def _import_library_target(name: str, key: str) -> Callable[..., Any]:
    """This is cached because each job of a sweep asks for a dozen such targets."""
    return _import_target(name, key)


def _import_target(name: str, key: str) -> Callable[..., Any]:
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate as hydra_instantiate

    from harness.config.hydra_versions import allow_targets

    try:
        with allow_targets([name]):
            target: partial[Any] = hydra_instantiate({"_target_": name, "_partial_": True})
    except InstantiationException as error:
        root_cause: BaseException = error
        while root_cause.__cause__:
            root_cause = root_cause.__cause__
        cause = _describe_missing_member(name, root_cause) or describe_error(root_cause)
        raise InputError(f"{key}._target_", f"could not load {name} ({cause})") from error
    if target.args or target.keywords:  # the name is itself a partial, whose arguments must stay
        return target
    return target.func


def _describe_missing_member(name: str, error: BaseException) -> str | None:
    """Say that a module lacks the name, if that is why the import failed.

    Hydra then looks for a submodule of that name, and reports that there is none.
    """
    if not isinstance(error, ImportError) or not f"{name}.".startswith(f"{error.name}."):
        return None
    module, _, member = str(error.name).rpartition(".")
    if module not in sys.modules:
        return None
    public_names = [name for name in dir(sys.modules[module]) if not name.startswith("_")]
    hint = suggest(member, public_names)
    if hint.startswith("Did"):
        return f"{module} has no {member}. {hint}"
    return f"{module} has no {member}"


def signature_parameters(function: Callable[..., Any]) -> Parameters:
    """Return a function's parameters. A built-in with no signature is taken to accept anything."""
    try:
        return inspect.signature(function).parameters
    except ValueError:
        return {"options": inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD)}


def instantiate(node: Any, key: str, *args: Any, **offered: Any) -> Any:
    """Call a node's `_target_` with the node's other keys, after building any nested targets.

    `key` is the node's place in the config, for refusals. `args` come first in the call. Each of
    `offered` is passed only if the target has such a parameter and the node leaves it unset.
    """
    target = locate_target(node, key)
    node_args = node.get("_args_", [])
    kwargs = {name: value for name, value in node.items() if name not in _RESERVED_KEYS}
    if node.get("_recursive_", True):
        node_args = _instantiate_nested(node_args, f"{key}._args_")
        kwargs = {name: _instantiate_nested(item, f"{key}.{name}") for name, item in kwargs.items()}
    args = (*args, *node_args)

    parameters = signature_parameters(target)
    for name, value in offered.items():
        if name in parameters and value is not None and kwargs.get(name) is None:
            kwargs[name] = value
    _refuse_unknown_arguments(key, kwargs, parameters)
    if node.get("_partial_"):
        return partial(target, *args, **kwargs)

    missing = _first_missing_argument(parameters, len(args), kwargs)
    if missing == "optimizer":
        raise InputError(key, "is called with the optimizer later: add `_partial_: true`")
    if missing:
        cause = f"{node['_target_']} needs it: add +{key}.{missing}=..."
        raise InputError(f"{key}.{missing}", cause)
    with as_input_error(key):
        return target(*args, **kwargs)


def instantiate_as(kind: type[T], node: Any, key: str, *args: Any, **offered: Any) -> T:
    """Instantiate a node, and refuse the result unless it is a `kind`.

    `_partial_` is ignored: other projects set it on nodes that their own code finishes building.
    """
    if isinstance(node, Mapping):
        node = {**node, "_partial_": False}
    return check_type(key, instantiate(node, key, *args, **offered), kind)


def _instantiate_nested(value: Any, key: str) -> Any:
    """Return `value` with every mapping in it that has a `_target_` replaced by its object."""
    if isinstance(value, list):
        return [_instantiate_nested(item, f"{key}[{i}]") for i, item in enumerate(value)]
    if not isinstance(value, Mapping):
        return value
    if "_target_" in value:
        return instantiate(value, key)
    return {name: _instantiate_nested(item, f"{key}.{name}") for name, item in value.items()}


def _refuse_unknown_arguments(key: str, kwargs: Mapping[str, Any], parameters: Parameters) -> None:
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    unknown = [name for name in kwargs if name not in parameters]
    if unknown:
        raise unknown_key(f"{key}.{unknown[0]}", [f"{key}.{name}" for name in parameters])


def _first_missing_argument(
    parameters: Parameters, num_positional: int, kwargs: Mapping[str, Any]
) -> str | None:
    for name, parameter in list(parameters.items())[num_positional:]:
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if is_named and parameter.default is parameter.empty and name not in kwargs:
            return name
    return None


def mark_reporting_hooks(config: Mapping[str, Any]) -> None:
    """Record in a config, in place, which of its hooks only report and so can't change a result.

    Stored configs are compared without importing the code that they name, so they must say it.
    """
    hooks = config.get("hooks")
    if not isinstance(hooks, Mapping):
        return
    for name, node in hooks.items():
        if not isinstance(node, dict) or name in ("progress", "tensorboard"):
            continue
        try:
            hook_class = locate_target(node, name)
        except InputError:
            continue  # it is refused when it is built
        if getattr(hook_class, "reports_only", False) is True:
            node[REPORTS_ONLY] = True
        else:
            node.pop(REPORTS_ONLY, None)
