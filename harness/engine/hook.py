"""The events of a run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

    from harness.engine.loop import Engine
    from harness.store.samples import LoggedSample
    from harness.store.schema import Result

Listeners = Mapping[str, dict[str, Callable[..., Any]]]
"""For each event, the methods that this rank calls, in order and under their hooks' names."""


class Hook:
    """A hook is a callback: code that the training loop calls at the events of a run.

    Subclass it, and override the events that you need. Each is given the `Engine`. Whatever must
    survive a resume goes in `state_dict`. Set `reports_only = True` in a hook that has no effect on
    training, or `every_rank = False` to run it on rank 0 alone. `shareable = True` lets the jobs of
    a sweep share updates in spite of it.

    >>> class StopWhenGood(harness.Hook):
    ...     def on_eval_end(self, engine, metrics):
    ...         if metrics["val_accuracy"] > 0.9:
    ...             engine.stop_early()
    >>> hooks = {"stop": StopWhenGood()}  # for harness.fit
    """

    every_rank = True
    """False runs it on rank 0 alone."""

    shareable = False
    """True if its effect up to an update depends on neither the run's length nor its folder,
    and its state is all in `state_dict`. Jobs of a sweep can then share updates."""

    reports_only = False
    """True if it has no effect on training. It may then be added or changed on resume, bars no
    sharing, runs on rank 0 alone, and is switched off with a warning if it raises."""

    def on_fit_start(self, engine: Engine) -> None:
        """Called as training starts or resumes, once any saved state is restored."""

    def on_epoch_start(self, engine: Engine) -> None:
        """Called before the first update of each epoch."""

    def on_step_start(self, engine: Engine) -> None:
        """Called before update number `engine.step`, whose rate is set by now."""

    def on_gradients(self, engine: Engine) -> None:
        """Called once the whole batch's gradients are in `.grad`: unscaled, and not yet clipped.

        `engine.skip_update()` leaves the update out.
        """

    def on_step_end(self, engine: Engine) -> None:
        """Called after each update. Numbers put in `engine.record` become columns of steps.csv."""

    def on_epoch_end(self, engine: Engine) -> None:
        """Called after the last update of each epoch."""

    def on_log(self, engine: Engine, records: Sequence[Mapping[str, float]]) -> None:
        """Called a few times a second, with the latest updates' records as plain numbers."""

    def on_eval_end(self, engine: Engine, metrics: dict[str, float]) -> None:
        """Called after each evaluation. Numbers added to `metrics` are logged, and can be
        monitored."""

    def on_sample(self, engine: Engine, sample: LoggedSample) -> None:
        """Called on rank 0 when a hook has logged an image or a text. `sample` has its `name`,
        its `step`, and the `path` of its file."""

    def on_fit_end(self, engine: Engine) -> None:
        """Called when training finishes, pauses or fails."""

    def on_save(self, engine: Engine, path: Path) -> None:
        """Called on rank 0, once the checkpoint at `path` is on the disk."""

    def on_result(self, engine: Engine, result: Result) -> None:
        """Called on rank 0, last of all, with what result.json holds."""

    def model_to_evaluate(self, engine: Engine, model: nn.Module) -> nn.Module:
        """Return the model to evaluate, such as a copy with averaged weights. Leave `model`
        unchanged."""
        return model

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint must hold of this hook: tensors, numbers, strings, lists and
        dicts only."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` returned, as the run resumes."""


class BuiltIn(Hook):
    """A hook that ships with the harness.

    It has two more events, and its `on_eval_end` comes after the user's hooks have added their
    metrics.
    """

    def after_new_groups(self, engine: Engine) -> None:
        """Called before the first update of a parameter group that was added during the run."""

    def after_new_data(self) -> None:
        """Called as a branch begins on other data or batches, where past losses are no guide."""
