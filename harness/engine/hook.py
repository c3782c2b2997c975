"""The events of a run."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.errors import describe_error

if TYPE_CHECKING:
    from torch import nn

    from harness.engine.loop import Engine
    from harness.store.schema import Result

log = logging.getLogger(__name__)


class Hook:
    """Override the events you need. Whatever must survive a resume goes in `state_dict`."""

    every_rank = True
    """False runs it on rank 0 alone."""

    shareable = False
    """True if its effect up to an update depends on neither the run's length nor its folder,
    and its state is all in `state_dict`. Jobs of a sweep can then share updates."""

    reports_only = False
    """True if it has no effect on training. It may then be added or changed on resume, bars no
    sharing, runs on rank 0 alone, and is switched off with a warning if it raises."""

    def on_fit_start(self, engine: Engine) -> None:
        """After any saved state is restored: `engine.step` need not be 0."""

    def on_epoch_start(self, engine: Engine) -> None: ...

    def on_step_start(self, engine: Engine) -> None:
        """Before update number `engine.step`."""

    def on_gradients(self, engine: Engine) -> None:
        """Once the whole batch's gradients are in `.grad`: unscaled, and not yet clipped.

        `engine.skip_update()` leaves the update out.
        """

    def on_step_end(self, engine: Engine) -> None:
        """After it. Numbers or tensors put in `engine.record` become columns of steps.csv."""

    def on_epoch_end(self, engine: Engine) -> None: ...

    def on_log(self, engine: Engine, records: Sequence[Mapping[str, float]]) -> None:
        """The latest updates' records, as plain numbers, a few times a second."""

    def on_eval_end(self, engine: Engine, metrics: dict[str, float]) -> None:
        """Numbers that are added to `metrics` are logged, and can be monitored."""

    def on_fit_end(self, engine: Engine) -> None:
        """However the run ends, pauses or fails."""

    def on_save(self, engine: Engine, path: Path) -> None:
        """On rank 0, once a checkpoint is on the disk."""

    def on_result(self, engine: Engine, result: Result) -> None:
        """On rank 0, last of all, with what result.json holds."""

    def model_to_evaluate(self, engine: Engine, model: nn.Module) -> nn.Module:
        """A chance to evaluate other weights than the training ones. Leave `model` unchanged."""
        return model

    def state_dict(self) -> dict[str, Any]:
        """Tensors, numbers, strings, lists and dicts only."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


EVENTS = tuple(name for name in vars(Hook) if name.startswith("on_"))


class BuiltIn(Hook):
    """A shipped hook. It hears of an evaluation once the user's hooks have added their metrics."""

    def after_new_groups(self, engine: Engine) -> None:
        """Before the first update of a parameter group that was added during the run."""

    def after_new_data(self) -> None:
        """As a branch begins on other data or batches: what was measured before is no guide."""


def overrides(hook: Hook, name: str) -> bool:
    method = getattr(hook, name, None)
    return method is not None and getattr(method, "__func__", None) is not getattr(BuiltIn, name)


def listeners(hooks: Mapping[str, Hook], rank: int) -> dict[str, dict[str, Callable[..., Any]]]:
    """For each event, the methods that this rank calls, in order and by their hook's name."""
    reporters = {name for name, hook in hooks.items() if hook.reports_only}
    active = {n: h for n, h in hooks.items() if not rank or (h.every_rank and n not in reporters)}
    failed: set[str] = set()
    found = {
        event: {
            name: _contained(name, getattr(h, event), failed)
            if name in reporters
            else getattr(h, event)
            for name, h in active.items()
            if overrides(h, event) and (event in EVENTS or name not in reporters)
        }
        for event in (*EVENTS, "model_to_evaluate", "after_new_groups")
    }
    late = [name for name in found["on_eval_end"] if hears_late(hooks[name])]
    return found | {"after_eval_end": {name: found["on_eval_end"].pop(name) for name in late}}


def hears_late(hook: Hook) -> bool:
    """Whether it is told of an evaluation only once no more metrics can be added."""
    return isinstance(hook, BuiltIn) or hook.reports_only


def _contained(name: str, method: Callable[..., None], failed: set[str]) -> Callable[..., None]:
    def call(engine: Engine, *details: object) -> None:
        if name in failed:
            return
        try:
            method(engine, *map(copy.copy, details))
        except Exception as error:
            failed.add(name)
            log.warning(
                "hooks.%s failed, and the run goes on without it: %s", name, describe_error(error)
            )

    return call
