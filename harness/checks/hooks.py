"""Check the hooks, and find which events each of them listens for."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from harness.engine.hook import BuiltIn, Hook, Listeners
from harness.errors import InputError, describe_error

if TYPE_CHECKING:
    from harness.engine.loop import Engine

log = logging.getLogger(__name__)

EVENTS = tuple(name for name in vars(Hook) if name.startswith("on_"))

_TRAINING_ONLY = ("model_to_evaluate", "after_new_groups")
"""The further methods that the engine calls, but not on a hook that only reports."""


_BEFORE_THE_PASSES = ("on_epoch_start", "on_step_start")
"""These come after an update's seeding, so a random draw in them would change its dropout."""


def check_hooks(hooks: Mapping[str, Hook], reserved_names: Collection[str]) -> None:
    """Refuse a hook that has a built-in hook's name, or a method that is a misspelt event."""
    for name, hook in hooks.items():
        if name in reserved_names:
            raise InputError(f"hooks.{name}", "that name is taken by a built-in hook")
        for method in dir(type(hook)):
            if method.startswith("on_") and method not in EVENTS:
                cause = f"{method} would never be called. The events are {', '.join(EVENTS)}"
                raise InputError(f"hooks.{name}", cause)


def find_listeners(hooks: Mapping[str, Hook], rank: int) -> Listeners:
    """Return, for each event, the methods that this rank calls.

    Only the methods that a hook overrides are listed, so an event that nobody wants costs nothing.
    The `on_eval_end` of a hook that adds no metrics is listed under `after_eval_end`, which comes
    once the metrics are complete.
    """
    events = (*EVENTS, *_TRAINING_ONLY)
    listeners: dict[str, dict[str, Callable[..., Any]]] = {event: {} for event in events}
    listeners["after_eval_end"] = {}
    failed_reporters: set[str] = set()

    for name, hook in hooks.items():
        if rank != 0 and runs_on_rank0_alone(hook):
            continue
        for event in EVENTS if hook.reports_only else events:
            if not _overrides(hook, event):
                continue
            method = getattr(hook, event)
            if hook.reports_only:
                method = _never_raising(name, method, failed_reporters)
                if event in _BEFORE_THE_PASSES:
                    method = _keeping_the_generators(method)
            if event == "on_fit_start":
                method = _adding_groups_once(method)
            if event == "on_eval_end" and not may_add_metrics(hook):
                listeners["after_eval_end"][name] = method
            else:
                listeners[event][name] = method

    # A hook that draws samples must see an update's whole effect, as on an average of the weights.
    after_update = listeners["on_step_end"]
    for name in [name for name in after_update if hooks[name].reports_only]:
        after_update[name] = after_update.pop(name)
    return listeners


def runs_on_rank0_alone(hook: Hook) -> bool:
    """Return whether the other ranks leave this hook out."""
    return hook.reports_only or not hook.every_rank


def may_add_metrics(hook: Hook) -> bool:
    """Return whether this is a user's hook that gets an evaluation's metrics to change."""
    only_reads = isinstance(hook, BuiltIn) or hook.reports_only
    return _overrides(hook, "on_eval_end") and not only_reads


def _overrides(hook: Hook, name: str) -> bool:
    method = getattr(hook, name, None)
    if method is None:
        return False
    return getattr(method, "__func__", None) is not getattr(BuiltIn, name)


def _never_raising(name: str, method: Callable[..., None], failed: set[str]) -> Callable[..., None]:
    """Wrap a reporting hook's method, so that it can neither end the run nor change its records."""

    def call(engine: Engine, *arguments: object) -> None:
        if name in failed:
            return
        try:
            method(engine, *[copy.copy(argument) for argument in arguments])
        except Exception as error:
            failed.add(name)
            cause = describe_error(error)
            log.warning("hooks.%s failed, and the run goes on without it: %s", name, cause)

    return call


def _keeping_the_generators(method: Callable[[Engine], None]) -> Callable[[Engine], None]:
    from harness.engine.randomness import preserve_generators

    def call(engine: Engine) -> None:
        with preserve_generators(engine.world.device):
            method(engine)

    return call


def _adding_groups_once(on_fit_start: Callable[[Engine], None]) -> Callable[[Engine], None]:
    """Wrap `on_fit_start`, which may add a parameter group that a resume has restored already."""

    def call(engine: Engine) -> None:
        with _ignoring_repeated_groups(engine.optimizer):
            on_fit_start(engine)

    return call


@contextmanager
def _ignoring_repeated_groups(optimizer: Any) -> Iterator[None]:
    """Have `add_param_group` pass over a group that the optimizer has, where torch would raise."""
    from torch import Tensor

    add_param_group = optimizer.add_param_group

    def add_unless_present(group: dict[str, Any]) -> None:
        params = group["params"]
        params = [params] if isinstance(params, Tensor) else list(params)
        # torch also takes (name, parameter) pairs.
        tensors = {item[1] if isinstance(item, tuple) else item for item in params}
        if all(tensors != set(existing["params"]) for existing in optimizer.param_groups):
            add_param_group({**group, "params": params})

    optimizer.add_param_group = add_unless_present
    try:
        yield
    finally:
        del optimizer.add_param_group
