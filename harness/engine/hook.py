"""The events of a run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

    from harness.engine.loop import Engine


class Hook:
    """Override the events you need. Whatever must survive a resume goes in `state_dict`."""

    every_rank = True
    """False for a hook that only reports: it then runs on rank 0 alone."""

    shareable = False
    """True if its effect up to an update depends on neither the run's length nor its folder,
    and its state is all in `state_dict`. Jobs of a sweep can then share updates."""

    def on_fit_start(self, engine: Engine) -> None:
        """After any saved state is restored: `engine.step` need not be 0."""

    def on_epoch_start(self, engine: Engine) -> None: ...

    def on_step_start(self, engine: Engine) -> None:
        """Before update number `engine.step`."""

    def on_step_end(self, engine: Engine) -> None:
        """After it. Numbers or tensors put in `engine.record` become columns of steps.csv."""

    def on_epoch_end(self, engine: Engine) -> None: ...

    def on_log(self, engine: Engine, records: Sequence[Mapping[str, float]]) -> None:
        """The latest updates' records, as plain numbers, a few times a second."""

    def on_eval_end(self, engine: Engine, metrics: Mapping[str, float]) -> None: ...

    def on_fit_end(self, engine: Engine) -> None:
        """However the run ends, pauses or fails."""

    def model_to_evaluate(self, engine: Engine, model: nn.Module) -> nn.Module:
        """A chance to evaluate other weights than the training ones. Leave `model` unchanged."""
        return model

    def state_dict(self) -> dict[str, Any]:
        """Tensors, numbers, strings, lists and dicts only."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


EVENTS = tuple(name for name in vars(Hook) if name.startswith("on_"))


def listeners(hooks: Iterable[Hook], rank: int) -> dict[str, list[Callable[..., Any]]]:
    """What this rank calls at each event, in order. Methods that were not overridden are left out,
    except that `on_fit_start` and `on_fit_end` come in pairs."""
    active = [hook for hook in hooks if hook.every_rank or not rank]
    return {
        name: [
            method
            for method in (getattr(hook, name) for hook in active)
            if "fit" in name or getattr(method, "__func__", None) is not vars(Hook)[name]
        ]
        for name in (*EVENTS, "model_to_evaluate")
    }
