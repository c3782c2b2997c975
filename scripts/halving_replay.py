"""Replay rules for halving on the logs of finished sweeps, and print what each would have picked.

Every job needs an evaluation where each round ends, unless it is still in its first epoch there.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from harness.config.plan import Plan
from harness.report.entries import Entry, read_entries
from harness.report.ranking import Ranking
from harness.store.folder import RunFolder
from harness.store.tables import EVALS, STEPS
from harness.sweeps.halving import (
    LOSS_WINDOW,
    MIN_FINALISTS,
    Bracket,
    Rung,
    RungResult,
    halving_rounds,
    to_prune,
)
from harness.sweeps.scores import Score, ranked_score, training_score

RATIO = 3
TIED_WITH_BEST = "Within the best's interval"


class JobLogs:
    """The schedule and the logged losses of one finished job."""

    def __init__(self, entry: Entry) -> None:
        plan = Plan(entry.config)
        self.plan = plan
        self.run = RunFolder(entry.path)
        self.curve = plan.scheduler().curve
        self.clock = plan.intervals.clock
        self.training_losses = np.array([row["loss"] for row in STEPS.rows(entry.path)])
        self.validation_losses = {row["step"]: row["val_loss"] for row in EVALS.rows(entry.path)}

    def loss(self, step: int) -> float:
        """Return the loss after `step` updates: in the first epoch, a mean of training losses."""
        if self.clock.epoch(step - 1) > 0 or step == self.clock.total:
            return self.validation_losses[step]
        window = round(LOSS_WINDOW * self.clock.total)
        return float(self.training_losses[max(0, step - window) : step].mean())

    def sweeps_score(self, step: int) -> Score:
        """Return the score that a real sweep gives the job after `step` updates."""
        is_last = step == self.clock.total
        if self.clock.epoch(step - 1) > 0 or is_last:
            score = ranked_score(self.run, self.plan, Rung(step, is_last))
        else:
            score = training_score(self.run, step, round(LOSS_WINDOW * self.clock.total))
        assert score, f"{self.run.path} has no score at update {step}"
        return score

    def forecast(self, step: int) -> float:
        """Return the final loss, as forecast from the later half of the first `step` updates.

        The training losses are fitted by a + b / sqrt(the sum of the rates so far).
        """
        inverse_roots = np.cumsum([self.curve(k) for k in range(self.clock.total)]) ** -0.5
        later_half = slice(step // 2, step)
        line = np.polyfit(inverse_roots[later_half], self.training_losses[later_half], 1)
        return float(np.polyval(line, inverse_roots[-1]))


def always_fair(result: RungResult, rival: RungResult) -> bool:
    """Rank any setting against any other."""
    return True


def fair_after_warmup(result: RungResult, rival: RungResult) -> bool:
    """Rank a setting against any other, once its warmup is over."""
    return not result.in_warmup


@dataclass(frozen=True)
class Rule:
    """A variant of halving."""

    is_fair: Callable[[RungResult, RungResult], bool] = always_fair
    score: Callable[[JobLogs, int], float] = JobLogs.loss
    first_seed_only: bool = False
    """Whether one seed trains through the rounds, and the others only for the finalists."""
    needs_a_clear_lead: bool = False
    """Whether it takes a real sweep's scores, and a gap in them that is more than noise."""


RULES = {
    "Plain successive halving": Rule(),
    "Never inside the warmup": Rule(fair_after_warmup),
    "By a forecast, after the warmup": Rule(fair_after_warmup, JobLogs.forecast),
    "Only at a like point": Rule(RungResult.may_be_judged_by),
    "Plain, seeds for survivors": Rule(first_seed_only=True),
    "A like point, seeds for survivors": Rule(RungResult.may_be_judged_by, first_seed_only=True),
    "A like point, seeds for survivors, a clear lead": Rule(
        RungResult.may_be_judged_by, first_seed_only=True, needs_a_clear_lead=True
    ),
}


class ReplayedBracket(Bracket[int]):
    """A bracket that is judged on old logs. A setting is an index into `logs`, a list of seeds."""

    def __init__(self, logs: Sequence[Sequence[JobLogs]], rule: Rule) -> None:
        min_survivors = MIN_FINALISTS if rule.first_seed_only else 1
        super().__init__(range(len(logs)), logs[0][0].clock.total, min_survivors=min_survivors)
        self.logs = logs
        self.rule = rule
        self.num_judged_seeds = 1 if rule.first_seed_only else len(logs[0])
        self.updates_of_pruned = 0
        """The updates that the pruned settings would have cost."""

    def has_waiting_seeds(self) -> bool:
        """Return whether the rule holds seeds back for the finalists."""
        return self.rule.first_seed_only

    def judge(self, rung: Rung) -> Collection[int]:
        """Return the settings that the rule prunes at a rung, and count what they have cost."""
        # The logs have no evaluation one update short of the end, so the final one stands in.
        step = self.total if rung.is_last else rung.step
        rule = Rule() if rung.is_last else self.rule
        results = {}
        for setting in self.survivors:
            seeds = self.logs[setting][: self.num_judged_seeds]
            if self.rule.needs_a_clear_lead:
                score = seeds[0].sweeps_score(step)
            else:
                score = Score((float(np.mean([rule.score(job, step) for job in seeds])),), "")
            result = RungResult.from_curve(seeds[0].curve, self.total, step, score.values)
            results[setting] = replace(result, samples=score.samples)
        is_ahead = RungResult.is_ahead_of
        if self.rule.needs_a_clear_lead:
            is_ahead = RungResult.is_clearly_ahead_of
        pruned = to_prune(results, RATIO, rule.is_fair, self.min_survivors, is_ahead)
        self.updates_of_pruned += len(pruned) * self.num_judged_seeds * step
        return pruned


def replay(logs: Sequence[Sequence[JobLogs]], rule: Rule) -> tuple[int, float]:
    """Return the index of the setting that a rule picks, and its share of the grid's updates.

    `logs` holds each setting's seeds, with the best setting first.
    """
    bracket = ReplayedBracket(logs, rule)
    for _ in halving_rounds([bracket]):
        pass  # there is nothing to train
    updates_per_setting = len(logs[0]) * bracket.total
    updates = bracket.updates_of_pruned + len(bracket.survivors) * updates_per_setting
    return min(bracket.survivors), updates / (len(logs) * updates_per_setting)


def replay_sweep(sweep: Path) -> dict[str, str]:
    """Return a sweep's column of the table: the place of each rule's pick, and its cost."""
    rows = [row for row in Ranking(read_entries([sweep.absolute()])).rows if row.complete]
    logs = []
    for row in rows:
        entries = sorted(row.entries, key=lambda entry: entry.config["seed"])
        logs.append([JobLogs(entry) for entry in entries])
    best = rows[0]
    num_tied = sum(abs(row.mean - best.mean) <= (best.margin or 0) for row in rows)
    cells = {TIED_WITH_BEST: f"{num_tied} of {len(rows)}"}
    for name, rule in RULES.items():
        pick, cost = replay(logs, rule)
        remark = "" if pick < num_tied else " (outside)"
        cells[name] = f"{pick + 1}{remark}, {cost:.0%}"
    return cells


def main() -> None:
    """Print a Markdown table with a row for each rule, and a column for each sweep."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="+", type=Path)
    columns = [replay_sweep(sweep) for sweep in parser.parse_args().sweeps]
    for name in (TIED_WITH_BEST, *RULES):
        cells = [column[name] for column in columns]
        print("|", " | ".join([name, *cells]), "|")


if __name__ == "__main__":
    main()
