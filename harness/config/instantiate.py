"""Call the `_target_`s of a plain config, naming the key of whatever goes wrong."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

from harness.config.spellings import unknown_key
from harness.errors import (
    InputError,
    as_input_error,
    check_type,
    describe_error,
    suggest,
)
from harness.store.schema import REPORTS_ONLY

T = TypeVar("T")

_RESERVED = ("_target_", "_partial_", "_args_", "_recursive_", "_convert_", REPORTS_ONLY)


def locate_target(node: Any, key: str) -> Callable[..., Any]:
    name = node.get("_target_") if isinstance(node, Mapping) else None
    if not isinstance(name, str):
        raise InputError(f"{key}._target_", "is required: the dotted name of a class or function")
    return (_shipped if name.startswith(("harness.", "torch.")) else _located)(name, key)


def _located(name: str, key: str) -> Callable[..., Any]:
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate as hydra_instantiate

    try:
        found: partial[Any] = hydra_instantiate({"_target_": name, "_partial_": True})
    except InstantiationException as error:
        root: BaseException = error
        while root.__cause__:
            root = root.__cause__
        cause = _missing(name, root) or describe_error(root)
        raise InputError(f"{key}._target_", f"could not load {name} ({cause})") from error
    return found.func if not (found.args or found.keywords) else found


def _missing(name: str, error: BaseException) -> str | None:
    """Hydra looks for a submodule where a module lacks the name, and reports that."""
    module, _, member = str(getattr(error, "name", "")).rpartition(".")
    if not (isinstance(error, ImportError) and f"{name}.".startswith(f"{error.name}.")):
        return None
    if module not in sys.modules:
        return None
    hint = suggest(member, [own for own in dir(sys.modules[module]) if not own.startswith("_")])
    return f"{module} has no {member}" + (f". {hint}" if hint.startswith("Did") else "")


_shipped = cache(_located)
"""Each job of a sweep asks for a dozen of these."""


def signature_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # built-in functions have no signature
        return {"options": inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD)}


def instantiate(node: Any, key: str, *args: Any, **offered: Any) -> Any:
    """Build `node` and whatever is nested in it. `offered` fills arguments that it leaves unset."""
    function = locate_target(node, key)
    nested = _nested if node.get("_recursive_", True) else lambda value, key: value
    args = (*args, *nested(node.get("_args_", []), f"{key}._args_"))
    options = {k: nested(v, f"{key}.{k}") for k, v in node.items() if k not in _RESERVED}
    accepted = signature_parameters(function)
    options |= {
        name: value
        for name, value in offered.items()
        if name in accepted and value is not None and options.get(name) is None
    }
    if not any(p.kind is p.VAR_KEYWORD for p in accepted.values()):
        for name in options.keys() - accepted.keys():
            raise unknown_key(f"{key}.{name}", [f"{key}.{known}" for known in accepted])
    if node.get("_partial_"):
        return partial(function, *args, **options)
    for name, parameter in list(accepted.items())[len(args) :]:
        named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if named and parameter.default is parameter.empty and name not in options:
            if name == "optimizer":
                raise InputError(key, "is called with the optimizer later: add `_partial_: true`")
            raise InputError(f"{key}.{name}", f"{node['_target_']} needs it: add +{key}.{name}=...")
    with as_input_error(key):
        return function(*args, **options)


def instantiate_as(kind: type[T], node: Any, key: str, *args: Any, **offered: Any) -> T:
    """`instantiate`, for a node that must give a `kind`. Other projects finish such a node in
    their own code, and so mark it `_partial_`."""
    node = {**node, "_partial_": False} if isinstance(node, Mapping) else node
    return check_type(key, instantiate(node, key, *args, **offered), kind)


def _nested(value: Any, key: str) -> Any:
    if isinstance(value, list):
        return [_nested(item, f"{key}[{i}]") for i, item in enumerate(value)]
    if not isinstance(value, Mapping):
        return value
    if "_target_" in value:
        return instantiate(value, key)
    return {name: _nested(item, f"{key}.{name}") for name, item in value.items()}


def mark_reporters(config: Mapping[str, Any]) -> None:
    """Note in a config which hooks only report, since a folder is compared without its code."""
    hooks = config.get("hooks")
    for name, node in hooks.items() if isinstance(hooks, Mapping) else ():
        if isinstance(node, dict) and name not in ("progress", "tensorboard"):
            with suppress(InputError):  # it is refused when it is built
                if getattr(locate_target(node, name), "reports_only", False) is True:
                    node[REPORTS_ONLY] = True
                else:
                    node.pop(REPORTS_ONLY, None)
