"""Fit a run to a length in time, such as `trainer.duration=2h`, by measuring its pace once.

A rehearsal of a few updates is timed and thrown away. The pace that it gives is stored as
`trainer.seconds_per_update`, and from then on the run is one of a fixed number of updates.
"""

from __future__ import annotations

import copy
import logging
import shutil
import time
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

from harness.checks.plan import check_plan
from harness.clock import Duration, seconds_in
from harness.config.plan import Plan
from harness.engine.hook import Hook
from harness.engine.loop import Engine
from harness.engine.save_timer import seconds_between_saves
from harness.errors import InputError, RunError, describe_error
from harness.hooks import Thaw
from harness.hooks.clone import DetachComputedTensors
from harness.run.components import build_components
from harness.run.context import RunContext
from harness.run.lifecycle import Run
from harness.schedules import Explicit
from harness.store.folder import RunFolder, locked
from harness.store.schema import Launch, Result
from harness.system.process import is_first_rank, messages_from

log = logging.getLogger(__name__)

_REHEARSAL_SHARE = 0.03
"""The share of the time for which updates are timed, up to `_LONGEST_REHEARSAL` seconds."""
_LONGEST_REHEARSAL = 60
_FEWEST_UPDATES = 3
_MOST_UPDATES = 10**9
_HARMLESS_RATES: list[list[Duration]] = [[1e-6, "100%"]]
"""An update takes as long at any rate, and at this one the rehearsal can't diverge."""
_MOST_BESTS = 30
"""The first this many evaluations are taken to be the best so far, and so to end in a save."""


class Interrupted(Exception):
    """A signal came while the pace was being measured."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


@dataclass(frozen=True)
class Costs:
    """The seconds that each part of a run takes."""

    update: float
    evaluation: float
    save: float
    fixed: float
    """Building the run, and all that follows its last save."""

    def of_run(self, plan: Plan, updates: int) -> float:
        """Return how long the plan's run would take, if it had this many updates."""
        clock = replace(plan.units, is_estimate=True).with_duration("trainer.duration", updates)
        trainer = plan.trainer
        evaluations = 1.0
        if trainer.eval_every is not None and plan.has_validation:
            period = clock.first_period("trainer.eval_every", trainer.eval_every)
            evaluations = max(1, updates / period)
        seconds = self.update * updates + self.evaluation * evaluations

        saves = min(evaluations, _MOST_BESTS)
        if trainer.checkpoint_every is not None:
            period = clock.first_period("trainer.checkpoint_every", trainer.checkpoint_every)
            saves += updates / period
        # Any other save starts that timer again.
        saves = max(saves, seconds / seconds_between_saves(trainer.checkpoint_minutes, self.save))
        return self.fixed + seconds + self.save * saves

    def updates_within(self, plan: Plan, seconds: float) -> int:
        """Return the most updates with which the plan's run ends in time."""
        lengths = range(1, _MOST_UPDATES)
        return bisect_right(lengths, seconds, key=lambda updates: self.of_run(plan, updates))


class Stopwatch(Hook):
    """A hook that times a run's parts, and ends the run once it has trained for `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._created_at = time.perf_counter()
        self._last_event_at = self._created_at
        self._started_at = self._created_at
        self._updates: list[float] = []
        self._evaluations: list[float] = []
        self._saves: list[float] = []

    def on_fit_start(self, engine: Engine) -> None:
        self._lap()
        self._started_at = self._last_event_at

    def on_step_end(self, engine: Engine) -> None:
        self._updates.append(self._lap())
        if engine.step == 1:  # it may have compiled the model
            self._started_at = self._last_event_at
        is_time = self._last_event_at - self._started_at > self._seconds
        if engine.world.any(is_time and engine.step >= _FEWEST_UPDATES):
            engine.stop_early()

    def on_eval_end(self, engine: Engine, metrics: Mapping[str, float]) -> None:
        self._evaluations.append(self._lap())

    def on_save(self, engine: Engine, path: Path) -> None:
        self._saves.append(self._lap())

    def costs(self) -> Costs:
        """Return what was measured. Call it on rank 0, as soon as the run has ended."""
        warm_updates = self._updates[len(self._updates) // 3 :]
        building = self._started_at - self._created_at
        return Costs(
            update=fmean(warm_updates),
            evaluation=median(self._evaluations or [0]),
            save=median(self._saves or [0]),
            fixed=building + self._lap(),
        )

    def _lap(self) -> float:
        """Return the seconds since the last event."""
        previous = self._last_event_at
        self._last_event_at = time.perf_counter()
        return self._last_event_at - previous


def measure_and_store_pace(
    plan: Plan, folder: RunFolder, launch: Launch, context: RunContext, began: float
) -> Plan:
    """Return the plan with a pace at which its run ends in time. Every rank must call this.

    The time counts from `began`, a reading of `time.perf_counter`.
    """
    try:
        plan = _with_measured_pace(plan, folder, context, began)
    except Interrupted:
        _store_config(folder, plan, launch)  # so that `resume` can begin the run
        raise
    check_plan(plan)
    if folder.exists():  # a sweep makes its jobs' folders before they run
        _store_config(folder, plan, launch)
    return plan


def _store_config(folder: RunFolder, plan: Plan, launch: Launch) -> None:
    if is_first_rank():
        folder.create(plan.config, launch)


def _with_measured_pace(plan: Plan, folder: RunFolder, context: RunContext, began: float) -> Plan:
    """Time a rehearsal, and return the plan with the pace that it gives."""
    seconds = seconds_in(plan.trainer.duration)
    assert seconds is not None
    log.info("measuring the pace, to fit the run into %s", plan.trainer.duration)
    stopwatch = Stopwatch(min(_REHEARSAL_SHARE * seconds, _LONGEST_REHEARSAL))
    rehearsal = _rehearsal_of(plan).estimated()
    reporters = [name for name, hook in rehearsal.hooks().items() if hook.reports_only]
    rehearsal_context = RunContext(
        stop=context.stop,
        quiet=True,
        # No tracker is to hear of it. TensorBoard stays in the folder, and costs time.
        without_hooks=[name for name in reporters if name != "tensorboard"],
        observers={"stopwatch": stopwatch},
    )
    with (
        _scratch_run(folder) as scratch,
        messages_from(logging.ERROR),  # the run itself will say it all again
        build_components(rehearsal, context.slot, context.scratch) as components,
        context.stop.listening(),
    ):
        _check_ending(Run(components, scratch, Launch(), rehearsal_context).train())

        def count_updates() -> int:
            costs = stopwatch.costs()
            return costs.updates_within(plan, seconds - (time.perf_counter() - began))

        updates = components.world.run_on_rank0(count_updates)
    if not updates:
        cause = f"{plan.trainer.duration} is too short to start this run and make one update"
        raise InputError("trainer.duration", cause)

    paced = plan.with_pace(float(f"{seconds / updates:.6g}"))
    log.info(
        "%s is %s updates, at trainer.seconds_per_update=%g",
        plan.trainer.duration,
        f"{paced.trainer.length:,}",
        paced.trainer.seconds_per_update,
    )
    return paced


def _check_ending(result: Result) -> None:
    if result.signal:
        raise Interrupted(result.signal)
    if result.status == "diverged":
        raise RunError(f"the pace could not be measured: {result.error}")


@contextmanager
def _scratch_run(folder: RunFolder) -> Iterator[RunFolder]:
    """Provide a folder inside the run's, so that saves are timed on the same disk."""
    scratch = folder.path / ".pace"
    with ExitStack() as cleanup:
        if is_first_rank():
            cleanup.enter_context(locked(folder.path))
            shutil.rmtree(scratch, ignore_errors=True)  # a kill may have left one
            cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        yield RunFolder(scratch)


def _rehearsal_of(plan: Plan) -> Plan:
    """Return a plan with no end in sight, whose updates cost what the run's dearest ones do."""
    trainer: dict[str, Any] = {
        "duration": _MOST_UPDATES,
        "stop_at": None,
        "keep_at": None,
        "checkpoint_minutes": None,
    }
    config = copy.deepcopy(plan.config)
    config["trainer"].update(trainer)
    config["scheduler"] = {"_target_": "harness.schedules.Explicit", "phases": _HARMLESS_RATES}
    config["data"].pop("batch_ramp", None)
    config["init_from"] = None  # other weights take as long
    if not plan.objects:
        for hook in config["hooks"].values():
            if hook and hook.get("_target_") == "harness.hooks.Thaw":
                hook["at"] = 1
        for extra in (config.get("optimizers") or {}).values():
            if extra:
                extra.update(start=0, scheduler=config["scheduler"])
        return Plan(config)

    objects = _copy_trained_objects(plan.objects)
    objects["trainer"] = replace(plan.trainer, **trainer)
    objects["scheduler"] = Explicit(phases=_HARMLESS_RATES)
    objects["data"] = replace(plan.source, batch_ramp=None)
    for name, extra in objects["optimizers"].items():
        objects["optimizers"][name] = replace(extra, start=0, schedule=objects["scheduler"])
    for hook in objects["hooks"].values():
        if isinstance(hook, Thaw):
            hook.at = 1
    return Plan(config, objects=objects)


def _copy_trained_objects(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the arguments of `fit` that training changes, so that the user's stay untrained."""
    extras = objects.get("optimizers", {})
    optimizers = [objects["optimizer"], *(extra.optimizer for extra in extras.values())]
    memo: dict[int, Any] = {}
    # torch's own way of copying an optimizer drops the attributes of a subclass.
    for optimizer in optimizers:
        memo[id(optimizer)] = object.__new__(type(optimizer))
    hooks = {}
    for name, hook in objects["hooks"].items():
        if name == "tensorboard" or not hook.reports_only:
            hooks[name] = hook
    trained = {name: objects[name] for name in ("model", "task", "optimizer")}
    try:
        for optimizer in optimizers:
            vars(memo[id(optimizer)]).update(copy.deepcopy(vars(optimizer), memo))
        with DetachComputedTensors():
            return copy.deepcopy({**trained, "hooks": hooks, "optimizers": extras}, memo)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            "trainer.duration",
            f"the pace is measured on a copy of the model, the task and the hooks, and that can't "
            f"be made ({describe_error(error)}). Give seconds_per_update",
        ) from error
