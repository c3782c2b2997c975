"""Replay rules for halving on the logs of finished sweeps, and print what each would have picked.

Every job needs an evaluation where each round ends, unless it is still in its first epoch there.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.config.plan import Plan
from harness.report.entries import Entry, read_entries
from harness.report.ranking import Ranking
from harness.store.tables import EVALS, STEPS
from harness.sweeps.halving import FEWEST_FINALISTS, ROUNDS, Standing, losers
from harness.sweeps.rounds import WINDOW

RATIO = 3


class Logs:
    """One job's."""

    def __init__(self, entry: Entry) -> None:
        plan = Plan(entry.config)
        self.curve, self.clock = plan.scheduler().curve, plan.intervals.clock
        self.training = np.array([row["loss"] for row in STEPS.rows(entry.path)])
        self.validation = {row["step"]: row["val_loss"] for row in EVALS.rows(entry.path)}

    def loss(self, step: int) -> float:
        if self.clock.epoch(step - 1) or step == self.clock.total:
            return self.validation[step]
        return float(self.training[max(0, step - round(WINDOW * self.clock.total)) : step].mean())

    def forecast(self, step: int) -> float:
        """a + b / sqrt(sum of the rates), through the later half of its training losses."""
        sums = np.cumsum([self.curve(k) for k in range(self.clock.total)]) ** -0.5
        line = np.polyfit(sums[step // 2 : step], self.training[step // 2 : step], 1)
        return float(np.polyval(line, sums[-1]))


@dataclass(frozen=True)
class Rule:
    is_fair: Callable[[Standing, Standing], bool] = lambda own, other: True
    score: Callable[[Logs, int], float] = Logs.loss
    scouts: bool = False


RULES = {
    "Plain successive halving": Rule(),
    "Never inside the warmup": Rule(lambda own, other: not own.is_warming),
    "By a forecast, after the warmup": Rule(lambda own, other: not own.is_warming, Logs.forecast),
    "Only at a like point": Rule(Standing.may_be_judged_by),
    "Plain, seeds for survivors": Rule(scouts=True),
    "A like point, seeds for survivors": Rule(Standing.may_be_judged_by, scouts=True),
}


def replay(settings: Sequence[Sequence[Logs]], rule: Rule) -> tuple[int, float]:
    """Its pick's place among the `settings`, which are in order, and its share of the updates."""
    total, seeds = settings[0][0].clock.total, len(settings[0])
    used, alive, cost, done = 1 if rule.scouts else seeds, list(range(len(settings))), 0, 0
    for step in [*(round(share * total) for share in ROUNDS), total]:
        cost, done = cost + len(alive) * used * (step - done), step
        score, standings = rule.score if step < total else Logs.loss, {}
        for i in alive:
            own = (float(np.mean([score(logs, step) for logs in settings[i][:used]])),)
            standings[i] = Standing.on(settings[i][0].curve, total, step, own)
        if step < total or rule.scouts:
            fair = rule.is_fair if step < total else Rule().is_fair
            dropped = losers(standings, RATIO, fair, FEWEST_FINALISTS if rule.scouts else 1)
            alive = [i for i in alive if i not in dropped]
    cost += len(alive) * (seeds - used) * total
    return min(alive), cost / (len(settings) * seeds * total)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="+", type=Path)
    table: dict[str, list[str]] = {name: [] for name in ("Within the best's interval", *RULES)}
    for sweep in parser.parse_args().sweeps:
        rows = [row for row in Ranking(read_entries([sweep.absolute()])).rows if row.complete]
        logs = [[*map(Logs, sorted(row.entries, key=lambda e: e.config["seed"]))] for row in rows]
        inside = sum(abs(row.mean - rows[0].mean) <= (rows[0].margin or 0) for row in rows)
        table["Within the best's interval"].append(f"{inside} of {len(rows)}")
        for name, rule in RULES.items():
            place, cost = replay(logs, rule)
            table[name].append(f"{place + 1}{'' if place < inside else ' (outside)'}, {cost:.0%}")
    for name, cells in table.items():
        print("|", " | ".join([name, *cells]), "|")
