"""A grid trains in rounds, between which halving prunes it.

What is pruned follows from the jobs' logs alone, so a restarted sweep decides the same.
"""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

from harness.config.overrides import key_of
from harness.config.plan import Plan
from harness.monitor import Monitor
from harness.run.context import Pause
from harness.store.changes import config_hash, identity_keys
from harness.store.folder import RunFolder
from harness.store.sweep import SweepFolder
from harness.store.tables import EVALS, ROUNDS, STEPS
from harness.sweeps.grid import Grid
from harness.sweeps.halving import (
    LOSS_WINDOW,
    MIN_FINALISTS,
    Bracket,
    Rung,
    RungResult,
    halving_rounds,
    to_prune,
)

log = logging.getLogger(__name__)

Pauses = dict[str, Pause | None]
"""The jobs of a round by name, with where each is to pause. None lets a job train to its end."""

# Settings may differ in these data keys, and still have comparable validation losses.
_COMPARABLE_DATA_KEYS = (
    "data.batch_size",
    "data.batch_ramp",
    "data.crop_pad",
    "data.flip",
    "data.mean",
    "data.std",
    "data.channels_last",
)
# Settings must agree in these sections to have comparable training losses.
_TRAINING_LOSS_SECTIONS = ("model", "data", "task", "hooks", "seed")


def rounds(grid: Grid, folder: SweepFolder) -> Iterator[Pauses]:
    """Yield the jobs of each round, for the caller to train. Without halving there is one round."""
    names = grid.runnable
    ratio = grid.jobs[names[0]].config["sweep"].get("halving") if names else None
    brackets = _brackets(grid, folder, ratio) if ratio else []
    has_rivals = any(len(bracket.survivors) > MIN_FINALISTS for bracket in brackets)
    if ratio and not has_rivals:
        log.warning(
            "sweep.halving: nothing will be dropped. It takes more than %d settings that have the "
            "same length, data and task",
            MIN_FINALISTS,
        )
    entrants = _surviving_jobs(brackets)

    for number, rungs in halving_rounds(brackets):
        pauses: Pauses = {}
        for bracket, rung in rungs.items():
            pauses |= bracket.pauses(rung)
        if pauses:
            step = next(iter(rungs.values())).step
            log.info("round %d: %d settings, up to update %s", number, len(pauses), f"{step:,}")
            yield pauses
        if not all(bracket.has_reached(rung) for bracket, rung in rungs.items()):
            return

    pruned = entrants - _surviving_jobs(brackets)
    finalists = [name for name in names if name not in pruned]
    if has_rivals and not all(folder.run(name).result().over for name in finalists):
        log.info("the %d jobs that are left train to their end", len(finalists))
    yield dict.fromkeys(finalists)


class Score(NamedTuple):
    """What a setting is ranked by: `values`, of which lower is better, and their description."""

    values: tuple[float, ...]
    description: str


@dataclass(eq=False)
class Setting:
    """Jobs that differ only in their seed. The first trains through the rounds for all of them."""

    runs: list[RunFolder]
    plan: Plan

    @property
    def first_run(self) -> RunFolder:
        """The job with the lowest seed."""
        return self.runs[0]

    @property
    def validation_loss(self) -> str:
        """The name of the loss on the validation set that is monitored, such as `val_loss`."""
        monitor = self.plan.trainer.monitor or ""
        prefixes = [f"val_{name}_" for name in self.plan.config["data"].get("extra_val") or ()]
        return max(filter(monitor.startswith, prefixes), key=len, default="val_") + "loss"

    def mark_pruned(self, reason: str) -> None:
        """Record in each unfinished job's result that it was pruned, and why."""
        total = self.plan.intervals.clock.total
        for run in self.runs:
            result = run.result()
            keeps_its_error = result.status == "failed" and run is self.first_run
            if not result.over and not keeps_its_error:
                run.write_result(
                    replace(result, status="pruned", pruned=reason, error=None, total_steps=total)
                )

    def training_score(self, step: int, window: int) -> Score | None:
        """Return the mean loss of the `window` updates before `step`, if all of them are logged."""
        first_step = step - window
        rows = [row for row in STEPS.rows(self.first_run.path, step) if row["step"] >= first_step]
        losses = [row["loss"] for row in rows if not row.get("skipped")]
        if len(rows) < step - max(0, first_step) or not losses:
            return None
        mean = fmean(losses)
        return Score((mean,), f"training loss, {mean:.4g},")

    def validation_score(self, rung: Rung) -> Score | None:
        """Return the score of the evaluation at a rung, if there was one."""
        run = self.first_run
        evaluations = [*EVALS.rows(run.path), *ROUNDS.rows(run.path)]
        rows = [row for row in evaluations if row["step"] == rung.step]
        if not rows and rung.is_last and run.result().status == "finished":
            rows = list(EVALS.rows(run.path))
        if not rows:
            return None
        metrics = rows[-1]

        monitored = Monitor.parse("", run.result().monitor or "val_loss")
        if rung.is_last and monitored.metric not in metrics:
            return None  # a hook adds this metric, and hooks hear of no evaluation at a rung
        loss = Monitor(self.validation_loss, "min")
        # Early in a run, a loss tells more than a score such as accuracy.
        preferred = [monitored, loss] if rung.is_last else [loss, monitored]
        monitors = [monitor for monitor in preferred if monitor.metric in metrics]
        if not monitors:
            return None
        values = tuple(_lower_is_better(metrics[each.metric], each.mode) for each in monitors)
        deciding_metric = monitors[0].metric
        return Score(values, f"{deciding_metric}, {metrics[deciding_metric]:.4g},")


def _lower_is_better(value: float, mode: str) -> float:
    if math.isnan(value):
        return math.inf
    return value if mode == "min" else -value


class SweepBracket(Bracket[Setting]):
    """A bracket whose settings are jobs in a sweep's folder. A rung keeps about 1/`ratio` of it."""

    def __init__(self, settings: Sequence[Setting], ratio: float) -> None:
        plan = settings[0].plan
        super().__init__(settings, total=plan.intervals.clock.total, start=plan.branch_step)
        self.ratio = ratio

    def has_waiting_seeds(self) -> bool:
        """Return whether some survivor has more than one seed."""
        return any(len(setting.runs) > 1 for setting in self.survivors)

    def pauses(self, rung: Rung) -> Pauses:
        """Return the jobs that have still to train up to a rung, or to be evaluated there."""
        by_training_loss = self._may_use_training_loss(rung)
        pauses: Pauses = {}
        for setting in self.survivors:
            result = setting.first_run.result()
            if result.over or result.step > rung.step:
                continue
            if result.step == rung.step and self._score(setting, rung, by_training_loss):
                continue
            stops_earlier = setting.plan.intervals.stop_at < rung.step
            pause = Pause(rung.step, is_scored=not by_training_loss)
            pauses[setting.first_run.path.name] = None if stops_earlier else pause
        return pauses

    def has_reached(self, rung: Rung) -> bool:
        """Return whether every survivor has trained up to a rung, or else never will."""
        results = (setting.first_run.result() for setting in self.survivors)
        return all(
            result.over or result.status == "failed" or result.step >= rung.step
            for result in results
        )

    def judge(self, rung: Rung) -> list[Setting]:
        """Mark as pruned the settings that failed or rank too low at a rung, and return them.

        One that has no score here, because an earlier start trained it past the rung, is spared.
        """
        by_training_loss = self._may_use_training_loss(rung)
        reasons = {}
        scores = {}
        for setting in self.survivors:
            result = setting.first_run.result()
            if result.status in ("diverged", "failed") and result.step <= rung.step:
                reasons[setting] = f"at update {result.step:,}: its first seed {result.status}"
                continue
            score = self._score(setting, rung, by_training_loss)
            if score:
                scores[setting] = score

        results = {
            setting: self._rung_result(setting, rung, score) for setting, score in scores.items()
        }
        outranked = to_prune(results, self.ratio, min_survivors=self.min_survivors)
        which_rivals = "" if rung.is_last else " at a like point of their schedules"
        for setting, (place, num_rivals) in outranked.items():
            reasons[setting] = (
                f"at update {rung.step:,}: its {scores[setting].description} "
                f"ranked {place} of {num_rivals}{which_rivals}"
            )
        for setting, reason in reasons.items():
            setting.mark_pruned(reason)
        return list(reasons)

    def _score(self, setting: Setting, rung: Rung, by_training_loss: bool) -> Score | None:
        if by_training_loss:
            window = max(1, round(LOSS_WINDOW * (self.total - self.start)))
            return setting.training_score(rung.step, window)
        return setting.validation_score(rung)

    def _rung_result(self, setting: Setting, rung: Rung, score: Score) -> RungResult:
        if rung.is_last:  # every schedule has run its course, so any comparison is fair
            return RungResult(score.values)
        curve = setting.plan.scheduler().curve
        return RungResult.from_curve(curve, self.total, rung.step, score.values, self.start)

    def _may_use_training_loss(self, rung: Rung) -> bool:
        """Return whether the training loss can stand in for an evaluation at a rung.

        In the first epoch it is a loss on unseen data, and fair if all settings see the same data.
        """
        plans = [setting.plan for setting in self.survivors]
        if rung.is_last or plans[0].intervals.clock.epoch(rung.step - 1) > 0:
            return False
        if any(setting.validation_loss != "val_loss" for setting in self.survivors):
            return False
        # A hook may evaluate other weights than those that train, such as their average.
        if any(key.startswith("hooks") for key in identity_keys(plans[0].config)):
            return False
        return len({_training_loss_hash(plan) for plan in plans}) == 1


def _training_loss_hash(plan: Plan) -> str:
    """Return a hash that is equal for jobs whose training losses measure the same thing."""
    keys = identity_keys(plan.config)
    return config_hash({key: keys[key] for key in keys if key.startswith(_TRAINING_LOSS_SECTIONS)})


def _brackets(grid: Grid, folder: SweepFolder, ratio: float) -> list[SweepBracket]:
    """Group a grid's jobs into settings, and the settings into brackets."""
    plans = grid.valid_plans(grid.runnable)
    settings: dict[str, Setting] = {}
    rivals: dict[str, list[Setting]] = defaultdict(list)
    for name in sorted(plans, key=lambda name: plans[name].seed):
        plan = plans[name]
        seedless_hash = config_hash(plan.config | {"seed": None})
        if seedless_hash not in settings:
            settings[seedless_hash] = Setting([], plan)
            bracket_key = _bracket_key(plan, grid.jobs[name].launch.overrides)
            rivals[bracket_key].append(settings[seedless_hash])
        settings[seedless_hash].runs.append(folder.run(name))
    return [SweepBracket(members, ratio) for members in rivals.values()]


def _bracket_key(plan: Plan, overrides: Sequence[str]) -> str:
    """Return text that is equal for settings that compete.

    They must have the same length, data and task. Under `sweep.tune` they may differ only in the
    tuned key.
    """
    data_and_task = sorted(
        (key, repr(value))
        for key, value in identity_keys(plan.config).items()
        if key.startswith(("data.", "task.")) and not key.startswith(_COMPARABLE_DATA_KEYS)
    )
    parts: list[object] = [plan.branch_step, plan.intervals.clock.total, data_and_task]
    tuned_key = plan.config["sweep"].get("tune")
    if tuned_key:
        untuned = [other for other in overrides if key_of(other) not in (tuned_key, "seed")]
        parts.append(sorted(untuned))
    return repr(parts)


def _surviving_jobs(brackets: Sequence[SweepBracket]) -> set[str]:
    names: set[str] = set()
    for bracket in brackets:
        for setting in bracket.survivors:
            names.update(run.path.name for run in setting.runs)
    return names
