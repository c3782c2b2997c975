"""Train a grid in rounds. What is dropped follows from the jobs' logs, so a restart agrees."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from harness.config.overrides import key_of
from harness.config.plan import Plan
from harness.monitor import Monitor
from harness.run.context import Pause
from harness.store.changes import config_hash, identity_keys
from harness.store.folder import RunFolder
from harness.store.sweep import SweepFolder
from harness.store.tables import EVALS, ROUNDS, STEPS
from harness.sweeps import halving
from harness.sweeps.grid import Grid
from harness.sweeps.halving import Standing

log = logging.getLogger(__name__)

WINDOW = 0.1
"""A training loss is the mean over this share of the run."""
_RECIPE = tuple(
    f"data.{key}"
    for key in ("batch_size", "batch_ramp", "crop_pad", "flip", "mean", "std", "channels_last")
)
"""The data keys that leave validation losses comparable."""


@dataclass(eq=False)
class Setting:
    """Jobs that differ only in their seed. The first trains through the rounds for all of them."""

    runs: list[RunFolder]
    plan: Plan

    @property
    def loss(self) -> str:
        """The loss on the validation set that is monitored."""
        monitor = self.plan.trainer.monitor or ""
        sets = (f"val_{name}_" for name in self.plan.config["data"].get("extra_val") or ())
        return max(filter(monitor.startswith, sets), key=len, default="val_") + "loss"

    def prune(self, why: str) -> None:
        for run in self.runs:
            if not (result := run.result()).over and (
                result.status != "failed" or run is not self.runs[0]
            ):
                total = self.plan.intervals.clock.total
                run.write_result(
                    replace(result, status="pruned", pruned=why, error=None, total_steps=total)
                )


def rounds(grid: Grid, folder: SweepFolder) -> Iterator[dict[str, Pause | None]]:
    """The jobs of each round, with where each is to pause. Without halving there is one round."""
    names = grid.runnable
    ratio = next((grid.jobs[name].config["sweep"].get("halving") for name in names), None)
    contests = _contests(grid, folder) if ratio else []
    has_rivals = any(len(own) > halving.FEWEST_FINALISTS for own in contests)
    if ratio and not has_rivals:
        log.warning(
            "sweep.halving: nothing will be dropped. It takes more than %d settings that have the "
            "same length, data and task",
            halving.FEWEST_FINALISTS,
        )
    entered = {run.path.name for own in contests for setting in own for run in setting.runs}
    for number, share in enumerate((*halving.ROUNDS, 1), 1):
        judged = [(own, _Round(own, share)) for own in contests]
        judged = [(own, round_) for own, round_ in judged if round_.is_worth_it]
        if not judged:
            continue
        if pauses := {name: pause for _, own in judged for name, pause in own.pauses().items()}:
            log.info(
                "round %d: %d settings, up to update %s",
                number,
                len(pauses),
                f"{judged[0][1].step:,}",
            )
            yield pauses
        if not all(own.is_complete() for _, own in judged):
            return
        for contest, own in judged:
            for setting, why in own.losers(ratio or 1).items():
                setting.prune(why)
                contest.remove(setting)
    left = {run.path.name for own in contests for setting in own for run in setting.runs}
    last = [name for name in names if name in left or name not in entered]
    if has_rivals and not all(folder.run(name).result().over for name in last):
        log.info("the %d jobs that are left train to their end", len(last))
    yield dict.fromkeys(last)


def _contests(grid: Grid, folder: SweepFolder) -> list[list[Setting]]:
    """Settings compete if they have the same length, data and task and, under `sweep.tune`,
    differ only in that key."""
    settings: dict[str, Setting] = {}
    contests: dict[object, list[Setting]] = defaultdict(list)
    for name, plan in sorted(grid.plans(grid.runnable).items(), key=lambda pair: pair[1].seed):
        if (code := config_hash(plan.config | {"seed": None})) not in settings:
            settings[code], tune = Setting([], plan), plan.config["sweep"].get("tune")
            typed = (o for o in grid.jobs[name].launch.overrides if key_of(o) not in (tune, "seed"))
            data = sorted(
                (key, repr(value))
                for key, value in identity_keys(plan.config).items()
                if key.startswith(("data.", "task.")) and not key.startswith(_RECIPE)
            )
            contests[
                repr([plan.branch_step, plan.intervals.clock.total, data, tune and sorted(typed)])
            ].append(settings[code])
        settings[code].runs.append(folder.run(name))
    return list(contests.values())


class _Round:
    def __init__(self, settings: Sequence[Setting], share: float) -> None:
        self.settings, self.is_last = list(settings), share == 1
        clock = settings[0].plan.intervals.clock if settings else None
        self.total = clock.total if clock else 0
        self.since = settings[0].plan.branch_step if settings else 0
        self.step = min(self.since + round(share * (self.total - self.since)), self.total - 1)
        has_seeds = any(len(setting.runs) > 1 for setting in settings)
        self.is_worth_it = (
            len(settings) > halving.FEWEST_FINALISTS
            and self.step > self.since
            and (has_seeds or not self.is_last)
        )
        self._on_training = not self.is_last and self.is_worth_it and self._training_loss_is_fair()

    def pauses(self) -> dict[str, Pause | None]:
        found: dict[str, Pause | None] = {}
        for setting in self.settings:
            run, result = setting.runs[0], setting.runs[0].result()
            unscored = result.step == self.step and self._scores(setting) is None
            if not result.over and (result.step < self.step or unscored):
                in_reach = setting.plan.intervals.stop_at >= self.step
                found[run.path.name] = Pause(self.step, not self._on_training) if in_reach else None
        return found

    def is_complete(self) -> bool:
        results = (setting.runs[0].result() for setting in self.settings)
        return all(own.over or own.status == "failed" or own.step >= self.step for own in results)

    def losers(self, ratio: float) -> dict[Setting, str]:
        """One that has no score here, having been trained past it before, is not judged."""
        found, standings, shown = {}, {}, {}
        for setting in self.settings:
            result = setting.runs[0].result()
            if result.status in ("diverged", "failed") and result.step <= self.step:
                found[setting] = f"at update {result.step:,}: its first seed {result.status}"
            elif scored := self._scores(setting):
                (shown[setting], score), curve = scored, setting.plan.scheduler().curve
                standings[setting] = (
                    Standing(score)
                    if self.is_last
                    else Standing.on(curve, self.total, self.step, score, self.since)
                )
        for setting, (place, among) in halving.losers(
            standings, ratio, fewest=halving.FEWEST_FINALISTS
        ).items():
            rivals = "" if self.is_last else " at a like point of their schedules"
            found[setting] = (
                f"at update {self.step:,}: its {shown[setting]} ranked {place} of {among}{rivals}"
            )
        return found

    def _scores(self, setting: Setting) -> tuple[str, tuple[float, ...]] | None:
        """A phrase, and numbers of which lower is better. A loss tells more than an early score."""
        run = setting.runs[0]
        if self._on_training:
            first = self.step - max(1, round(WINDOW * (self.total - self.since)))
            logged = [row for row in STEPS.rows(run.path, self.step) if row["step"] >= first]
            losses = [row["loss"] for row in logged if not row.get("skipped")]
            if len(logged) < self.step - max(0, first) or not losses:
                return None
            return f"training loss, {fmean(losses):.4g},", (fmean(losses),)
        rows = [
            row
            for table in (EVALS, ROUNDS)
            for row in table.rows(run.path)
            if row["step"] == self.step
        ]
        if not rows and self.is_last and run.result().status == "finished":
            rows = list(EVALS.rows(run.path))
        if not rows:
            return None
        monitors = [
            Monitor.parse("", run.result().monitor or "val_loss"),
            Monitor(setting.loss, "min"),
        ]
        if self.is_last and monitors[0].metric not in rows[-1]:  # a hook adds it, at evaluations
            return None
        known = [
            own for own in (monitors if self.is_last else monitors[::-1]) if own.metric in rows[-1]
        ]
        values = (rows[-1][own.metric] * (1 if own.mode == "min" else -1) for own in known)
        numbers = tuple(math.inf if math.isnan(value) else value for value in values)
        return (f"{known[0].metric}, {rows[-1][known[0].metric]:.4g},", numbers) if known else None

    def _training_loss_is_fair(self) -> bool:
        """In the first epoch it is a loss on unseen data, if the settings all see the same."""
        plans = [setting.plan for setting in self.settings]
        rest = {
            config_hash(
                {
                    k: v
                    for k, v in identity_keys(plan.config).items()
                    if k.startswith(("model", "data", "task", "hooks", "seed"))
                }
            )
            for plan in plans
        }
        is_averaged = any(key.startswith("hooks") for key in identity_keys(plans[0].config))
        is_like_val = all(setting.loss == "val_loss" for setting in self.settings)
        is_unseen = not plans[0].intervals.clock.epoch(self.step - 1)
        return len(rest) == 1 and not is_averaged and is_like_val and is_unseen
