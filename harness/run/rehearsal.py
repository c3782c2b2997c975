"""Train a few updates of a run with some settings changed, in a process of their own."""

from __future__ import annotations

import logging
import multiprocessing
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Protocol

from harness.checks.ownership import is_defined_in
from harness.checks.trace import Trace
from harness.config.app import Job
from harness.config.plan import Plan
from harness.engine.hook import Hook
from harness.errors import InputError, describe_error
from harness.run.context import Pause, RunContext
from harness.run.start import train
from harness.schedules import Cosine
from harness.store.folder import RunFolder
from harness.store.schema import Launch

_VALIDATION_BATCHES = 2


class Subject(Protocol):
    """The run that is being checked. It must survive pickling."""

    def plan(self, trainer_changes: Mapping[str, Any], folder: Path) -> Plan:
        """Return a plan of new objects, with these `trainer` settings and a short validation."""


@dataclass(frozen=True)
class ConfiguredRun:
    """A subject that is given by a config."""

    job: Job

    def plan(self, trainer_changes: Mapping[str, Any], folder: Path) -> Plan:
        config = dict(self.job.config)
        has_validation = self.job.plan().has_validation
        config["trainer"] = {**config["trainer"], **_fitting(trainer_changes, has_validation)}
        data = config["data"]
        if has_validation and "val_limit" in data and isinstance(data.get("batch_size"), int):
            config["data"] = {
                **data,
                "val_limit": _val_limit(data["val_limit"], data["batch_size"]),
            }
        return Job(config, self.job.launch).plan()


@dataclass(frozen=True)
class ScriptedRun:
    """A subject that is given by a function, which returns the arguments of `fit`."""

    make_arguments: Callable[[], Mapping[str, Any]]

    def plan(self, trainer_changes: Mapping[str, Any], folder: Path) -> Plan:
        from harness.engine.randomness import reseed
        from harness.run.from_objects import check_returned_arguments, plan_from_objects

        reseed("rehearsal")  # every rehearsal must start from the same weights
        arguments = check_returned_arguments(self.make_arguments())
        arguments["folder"] = RunFolder(folder)
        arguments.setdefault("schedule", Cosine())  # a function for `tune` may leave it out
        data = arguments["data"]
        if data.has_validation:
            arguments["data"] = replace(data, val_limit=_val_limit(data.val_limit, data.batch_size))
        trainer_changes = _fitting(trainer_changes, data.has_validation)
        arguments["trainer"] = replace(arguments["trainer"], **trainer_changes)
        return plan_from_objects(**arguments)


@dataclass(frozen=True, kw_only=True)
class Rehearsal:
    """One way to train the subject's first updates."""

    subject: Subject
    folder: Path
    until: int
    """The update at which to pause."""
    trainer_changes: Mapping[str, Any] = field(default_factory=dict)
    with_reporters: bool = False
    """Whether the user's `reports_only` hooks take part. Ours never do, so no tracker hears."""
    intervention: Literal["silent evaluations", "hold still"] | None = None
    """A hook to add: `SilentEvaluations` evaluates after each update, `HoldStill` skips each."""
    is_resume: bool = False
    """Whether it continues the rehearsal that paused in `folder`."""


def rehearse(rehearsal: Rehearsal) -> Trace:
    """Train in this process, and return the trace. An error is recorded there, and not raised."""
    trace = Trace()
    logger = logging.getLogger("harness")
    earlier_settings = (logger.handlers, logger.propagate)
    logger.handlers = [_WarningCollector(trace.warnings)]
    logger.propagate = False
    try:
        _train(rehearsal, trace)
    except Exception as error:
        trace.error = describe_error(error)
        trace.was_refused = isinstance(error, InputError)
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            logging.getLogger().exception("the rehearsal failed")
    finally:
        logger.handlers, logger.propagate = earlier_settings
    return trace


def rehearse_in_new_process(rehearsal: Rehearsal) -> Trace:
    """As `rehearse`, but no global variable is carried over from one rehearsal to the next.

    Most are forked from a server that has imported torch, which saves seconds. A resume gets a new
    interpreter, as a real one would, with another order for its sets.
    """
    can_fork = "forkserver" in multiprocessing.get_all_start_methods()
    context = multiprocessing.get_context(
        "forkserver" if can_fork and not rehearsal.is_resume else "spawn"
    )
    if can_fork:
        multiprocessing.set_forkserver_preload(["torch._dynamo", "harness.run.lifecycle"])
    with ProcessPoolExecutor(1, context) as child:
        try:
            return child.submit(_rehearse_as_child, rehearsal, dict(os.environ)).result()
        except BrokenProcessPool:
            return Trace(error="its process was killed, as happens when memory runs out")


def _rehearse_as_child(rehearsal: Rehearsal, environment: Mapping[str, str]) -> Trace:
    os.environ.update(environment)  # the server has the variables of when it was started
    multiprocessing.set_start_method(None, force=True)  # data workers start as in a real run
    return rehearse(rehearsal)


def _train(rehearsal: Rehearsal, trace: Trace) -> None:
    from harness.checks.recorder import EarlyStarts, HoldStill, Recorder, SilentEvaluations

    plan = rehearsal.subject.plan(rehearsal.trainer_changes, rehearsal.folder).at_some_pace()
    # Hooks run in this order, so an update is recorded before the silent evaluation that follows.
    observers: dict[str, Hook] = {"check starts": EarlyStarts()}
    if rehearsal.intervention == "hold still":
        observers["check intervention"] = HoldStill()
    observers["check recorder"] = Recorder(trace)
    if rehearsal.intervention == "silent evaluations":
        observers["check intervention"] = SilentEvaluations()
    context = RunContext(
        pause=Pause(min(rehearsal.until, plan.intervals.clock.total), is_scored=False),
        observers=observers,
        without_hooks=_reporters_to_leave_out(plan, rehearsal.with_reporters),
    )
    result = train(plan, rehearsal.folder, Launch(), context).result
    if result.signal:
        raise KeyboardInterrupt
    trace.error = result.error


def _reporters_to_leave_out(plan: Plan, keep_user_reporters: bool) -> list[str]:
    """Return the names of the hooks that only report, and that a rehearsal runs without."""
    names = []
    for name, hook in plan.hooks().items():
        is_ours = any(is_defined_in(kind, "harness.hooks") for kind in type(hook).__mro__)
        is_unwanted = hook.reports_only and (is_ours or not keep_user_reporters)
        if is_unwanted or name in ("progress", "tensorboard"):
            names.append(name)
    return names


def _fitting(trainer_changes: Mapping[str, Any], has_validation: bool) -> dict[str, Any]:
    """Return the changes without `eval_every`, if a run with no validation set would refuse it."""
    return {k: value for k, value in trainer_changes.items() if has_validation or k != "eval_every"}


def _val_limit(configured: int | None, batch_size: int) -> int:
    most = _VALIDATION_BATCHES * batch_size
    return min(configured or most, most)


class _WarningCollector(logging.Handler):
    def __init__(self, warnings: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._warnings = warnings

    def emit(self, record: logging.LogRecord) -> None:
        self._warnings.append(record.getMessage())
