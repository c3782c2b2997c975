"""A grid trains in rounds, between which halving prunes it.

What is pruned follows from the jobs' logs alone, so a restarted sweep decides the same.
"""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from harness.config.overrides import key_of
from harness.config.plan import Plan
from harness.run.context import Pause
from harness.store import migrate
from harness.store.changes import When, config_hash, hook_settings, identity_keys, may_change
from harness.store.folder import RunFolder
from harness.store.schema import HalvingRules
from harness.store.settings import is_within
from harness.store.sweep import SweepFolder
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
from harness.sweeps.scores import (
    Score,
    best_so_far,
    loss_first_score,
    ranked_score,
    ranks_by_best,
    training_score,
    validation_loss,
)
from harness.sweeps.thaws import last_thaw, may_yet_thaw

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
# A training loss on unseen data is a guide to these monitors, and not to one of the user's.
_FOLLOW_THE_LOSS = ("val_loss", "val_loss:min", "val_accuracy", "val_accuracy:max")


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


@dataclass(eq=False)
class Setting:
    """Jobs that differ only in their seed. The first trains through the rounds for all of them."""

    runs: list[RunFolder]
    plan: Plan

    @property
    def first_run(self) -> RunFolder:
        """The job with the lowest seed."""
        return self.runs[0]

    @cached_property
    def thaw(self) -> int:
        """The update at which the last part of the model begins to train, or 0."""
        return last_thaw(self.plan)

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


class SweepBracket(Bracket[Setting]):
    """A bracket whose settings are jobs in a sweep's folder. A rung keeps about 1/`ratio` of it."""

    def __init__(self, settings: Sequence[Setting], ratio: float, rules: HalvingRules) -> None:
        plan = settings[0].plan
        super().__init__(settings, total=plan.intervals.clock.total, start=plan.branch_step)
        self.ratio = ratio
        self.rules = rules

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
        num_unscored = 0
        for setting in self.survivors:
            result = setting.first_run.result()
            if self._fell_short(setting, rung, by_training_loss):
                reasons[setting] = f"at update {result.step:,}: its first seed {result.status}"
                continue
            score = self._score(setting, rung, by_training_loss)
            if score:
                scores[setting] = score
            elif result.step == rung.step and not result.over:
                num_unscored += 1
        if num_unscored:
            log.warning(
                "sweep.halving: %d settings go on unjudged, as they have no value of "
                "trainer.monitor at update %s. A hook's metric exists only where "
                "trainer.eval_every evaluates",
                num_unscored,
                f"{rung.step:,}",
            )

        results = {
            setting: self._rung_result(setting, rung, score) for setting, score in scores.items()
        }
        is_ahead = RungResult.is_ahead_of
        if self.rules.allows_for_noise:
            is_ahead = RungResult.is_clearly_ahead_of
        outranked = to_prune(
            results, self.ratio, min_survivors=self.min_survivors, is_ahead=is_ahead
        )
        leader = self._leader(list(scores), rung)
        if leader:
            outranked.pop(leader, None)
        which_rivals = "" if rung.is_last else " at a like point of their schedules"
        for setting, (place, num_rivals) in outranked.items():
            reasons[setting] = (
                f"at update {rung.step:,}: its {scores[setting].description} "
                f"ranked {place} of {num_rivals}{which_rivals}"
            )
        for setting, reason in reasons.items():
            setting.mark_pruned(reason)
        return list(reasons)

    def _fell_short(self, setting: Setting, rung: Rung, by_training_loss: bool) -> bool:
        """Return whether a setting's first seed diverged or failed on its way to a rung."""
        result = setting.first_run.result()
        if result.status == "failed" and result.step == rung.step:
            # With a score it failed in the next round, which will try it again.
            return self._score(setting, rung, by_training_loss) is None
        return result.status in ("diverged", "failed") and result.step <= rung.step

    def _score(self, setting: Setting, rung: Rung, by_training_loss: bool) -> Score | None:
        if by_training_loss:
            window = max(1, round(LOSS_WINDOW * (self.total - self.start)))
            return training_score(setting.first_run, rung.step, window)
        if self.rules.follows_the_ranking:
            return ranked_score(setting.first_run, setting.plan, rung)
        return loss_first_score(setting.first_run, setting.plan, rung)

    def _leader(self, settings: Sequence[Setting], rung: Rung) -> Setting | None:
        """Return the setting with the best evaluation so far, if the sweep ranks by those.

        It wins unless another does better later, and an evaluation at a rung does not count there.
        """
        if not (self.rules.follows_the_ranking and settings and ranks_by_best(settings[0].plan)):
            return None
        scores = {each: best_so_far(each.first_run, each.plan, rung) for each in settings}
        leader = min(settings, key=lambda setting: scores[setting])
        return leader if math.isfinite(scores[leader]) else None

    def _rung_result(self, setting: Setting, rung: Rung, score: Score) -> RungResult:
        if rung.is_last:  # every schedule has run its course, so any comparison is fair
            return RungResult(score.values)
        thaw = 0
        if self.rules.waits_for_thaws:
            is_unknown = may_yet_thaw(setting.first_run, setting.plan, rung)
            thaw = self.total if is_unknown else setting.thaw
        curve = setting.plan.scheduler().curve
        result = RungResult.from_curve(curve, self.total, rung.step, score.values, self.start, thaw)
        return replace(result, samples=score.samples)

    def _may_use_training_loss(self, rung: Rung) -> bool:
        """Return whether the training loss can stand in for an evaluation at a rung.

        In the first epoch it is a loss on unseen data, and fair if all settings see the same data.
        """
        plans = [setting.plan for setting in self.survivors]
        if rung.is_last or plans[0].intervals.clock.epoch(rung.step - 1) > 0:
            return False
        if any(validation_loss(plan) != "val_loss" for plan in plans):
            return False
        if self.rules.follows_the_ranking and not all(map(_ranking_follows_the_loss, plans)):
            return False
        # A hook may evaluate other weights than those that train, such as their average.
        if any(key.startswith("hooks") for key in identity_keys(plans[0].config)):
            return False
        return len({_training_loss_hash(plan) for plan in plans}) == 1


def _ranking_follows_the_loss(plan: Plan) -> bool:
    """Return whether a lower training loss on unseen data means a higher place in the report."""
    data = plan.config["data"]
    # A validation set that the user brings may be unlike the training set.
    may_be_in_the_files = data.get("path") and not data.get("val_fraction")
    if ranks_by_best(plan) or data.get("val_path") or data.get("val") or may_be_in_the_files:
        return False
    if plan.trainer.monitor is None:  # a task of the user's may monitor anything
        return str(plan.config["task"]["_target_"]).startswith("harness.")
    return plan.trainer.monitor in _FOLLOW_THE_LOSS


def _training_loss_hash(plan: Plan) -> str:
    """Return a hash that is equal for jobs whose training losses measure the same thing."""
    keys = identity_keys(plan.config)
    return config_hash({key: keys[key] for key in keys if key.startswith(_TRAINING_LOSS_SECTIONS)})


def _brackets(grid: Grid, folder: SweepFolder, ratio: float) -> list[SweepBracket]:
    """Group a grid's jobs into settings, and the settings into brackets."""
    rules = migrate.halving_rules(folder.defaults_format())
    plans = grid.valid_plans(grid.runnable)
    settings: dict[str, Setting] = {}
    rivals: dict[str, list[Setting]] = defaultdict(list)
    for name in sorted(plans, key=lambda name: plans[name].seed):
        plan = plans[name]
        seedless_hash = config_hash(plan.config | {"seed": None})
        if seedless_hash not in settings:
            settings[seedless_hash] = Setting([], plan)
            bracket_key = _bracket_key(plan, grid.jobs[name].launch.overrides)
            if rules.follows_the_ranking:  # scores of different metrics can't be compared
                bracket_key += repr(plan.trainer.monitor)
            rivals[bracket_key].append(settings[seedless_hash])
        settings[seedless_hash].runs.append(folder.run(name))
    return [SweepBracket(members, ratio, rules) for members in rivals.values()]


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
        untuned = []
        for override in overrides:
            key = key_of(override)
            # A job has the overrides of the start that made it, whose harmless ones may be others.
            is_harmless = may_change(key, When.RESUME)
            if key not in (tuned_key, "seed") and not is_harmless and not key.startswith("hooks"):
                untuned.append(override)
        # Only the config tells the hooks that train from those that report.
        for key, value in hook_settings(plan.config).items():
            if not is_within(key, tuned_key):
                untuned.append(f"{key}={value!r}")
        parts.append(sorted(untuned))
    return repr(parts)


def _surviving_jobs(brackets: Sequence[SweepBracket]) -> set[str]:
    names: set[str] = set()
    for bracket in brackets:
        for setting in bracket.survivors:
            names.update(run.path.name for run in setting.runs)
    return names
