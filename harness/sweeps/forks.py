"""A fork is an update at which jobs with a common prefix part. They are found here, once a sweep.

prefixes.py uses them to compute each common prefix only once.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping

from harness.config.extra_optimizers import ScheduledValues
from harness.config.plan import Plan

_SHORTEST_SHARED_PREFIX = 2


def fork_steps(plans: Mapping[str, Plan]) -> dict[str, list[int]]:
    """Return for each job the numbers of updates up to which it is the same run as some other.

    The plans must differ only in schedule or length. Jobs are walked together for as long as they
    agree, and then in groups. So each job's shared updates are looked at once, however many other
    jobs there are.
    """
    signatures = {
        name: _update_signature(name, plan)
        for name, plan in plans.items()
        if ScheduledValues(plan).shareable
    }
    forks: dict[str, list[int]] = {name: [] for name in plans}
    to_walk = [(0, list(signatures))]  # a step, and jobs that agree on every update before it
    while to_walk:
        step, names = to_walk.pop()
        if len(names) < 2:
            continue
        groups = defaultdict(list)
        for name in names:
            groups[signatures[name](step)].append(name)
        if len(groups) > 1 and step >= _SHORTEST_SHARED_PREFIX:
            for name in names:
                forks[name].append(step)
        to_walk.extend((step + 1, group) for group in groups.values())
    return forks


def _update_signature(name: str, plan: Plan) -> Callable[[int], object]:
    """Return a function of the step that is equal for two jobs if that update is the same in both.

    The evaluations and saves that follow the update count as part of it.
    """
    scheduled_values = ScheduledValues(plan).at
    intervals = plan.intervals

    def signature(step: int) -> object:
        done = step + 1
        if done >= intervals.stop_at:
            return name  # a job evaluates or saves where it ends, so its last update is its own
        events = (intervals.evaluates(done), intervals.saves(done), done in intervals.keep_at)
        return (*scheduled_values(step).items(), *events)

    return signature
