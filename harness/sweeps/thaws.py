"""Find out when all of a model trains. Until then its loss says little of how the run will end."""

from __future__ import annotations

from harness.config.extra_optimizers import extra_schedulers
from harness.config.instantiate import instantiate_as, locate_target
from harness.config.plan import Plan
from harness.config.secrets import reveal_secrets
from harness.hooks import Thaw
from harness.store.folder import RunFolder
from harness.store.schema import REPORTS_ONLY
from harness.store.tables import FROZEN_COLUMN
from harness.sweeps.halving import Rung
from harness.sweeps.scores import evaluation_at


def last_thaw(plan: Plan) -> int:
    """Return the update at which the last part of the model begins to train, or 0.

    A part may wait for `hooks=thaw`, for its optimizer's `start`, or for its group's schedule to
    leave a rate of 0.
    """
    clock = plan.intervals.clock
    thaws = [0, *(extra.start for extra in extra_schedulers(plan) if extra.start < clock.total)]
    for name, section in reveal_secrets(plan.config, "hooks").items():
        if section is None or section.get(REPORTS_ONLY):
            continue
        key = f"hooks.{name}"
        hook_class = locate_target(section, key)
        if isinstance(hook_class, type) and issubclass(hook_class, Thaw):
            hook = instantiate_as(Thaw, section, key)
            thaws.append(clock.steps(f"{key}.at", hook.at, at_least=1))

    curve = plan.scheduler().curve
    if curve.groups:
        for rate in (curve.at, *curve.groups.values()):
            thaws.append(next((step for step in range(clock.total) if rate(step) > 0), 0))
    return max(thaws)


def may_yet_thaw(run: RunFolder, plan: Plan, rung: Rung) -> bool:
    """Return whether parameters are frozen at a rung, with a hook of the user's to thaw them."""
    for section in plan.config["hooks"].values():
        if section is None or section.get(REPORTS_ONLY):
            continue
        if not section["_target_"].startswith("harness."):
            return FROZEN_COLUMN in (evaluation_at(run, rung) or {})
    return False
