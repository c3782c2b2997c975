"""Where the jobs of one family part from each other, worked out once for the whole sweep."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping

from harness.config.plan import Plan

_WORTH_SHARING = 2


def fork_steps(plans: Mapping[str, Plan]) -> dict[str, list[int]]:
    """For each job, the counts of updates up to which it is the same run as some sibling.

    Jobs are walked together for as long as they agree, and then in groups. So each job's shared
    updates are looked at once, however many siblings it has.
    """
    keys = {name: _key(name, plan) for name, plan in plans.items() if plan.scheduler().shareable}
    found: dict[str, list[int]] = {name: [] for name in plans}
    groups = [(0, list(keys))]
    while groups:
        step, names = groups.pop()
        if len(names) < 2:
            continue
        parts = defaultdict(list)
        for name in names:
            parts[keys[name](step)].append(name)
        for name in names if len(parts) > 1 and step >= _WORTH_SHARING else ():
            found[name].append(step)
        groups += [(step + 1, part) for part in parts.values()]
    return found


def _key(name: str, plan: Plan) -> Callable[[int], object]:
    """Equal for two jobs if their update k is the same, and so are its saves and evaluations."""
    values, intervals = plan.scheduler().values, plan.intervals

    def key(k: int) -> object:
        done = k + 1
        if done >= intervals.stop_at:  # it evaluates or saves where it ends, unlike a sibling
            return name
        events = (intervals.evaluates(done), intervals.saves(done), done in intervals.keep_at)
        return (*values(k).items(), *events)

    return key
