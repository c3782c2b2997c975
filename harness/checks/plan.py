"""Refuse bad settings before torch is loaded or a folder is made, however a run was started."""

from __future__ import annotations

import logging
from collections.abc import Iterable

from harness.clock import seconds_in
from harness.config.plan import Plan
from harness.config.secrets import check_secrets
from harness.config.sections import SWEEP_DEFAULTS
from harness.errors import InputError
from harness.hooks import EarlyStop

log = logging.getLogger(__name__)


def check_plan(plan: Plan) -> None:
    """Refuse, or warn of, settings that are wrong alone or make no sense together."""
    if not plan.objects:
        check_secrets(plan.config)
    is_timed = seconds_in(plan.trainer.duration) is not None
    if plan.trainer.seconds_per_update and not is_timed and not plan.parent:
        cause = "has no effect unless trainer.duration is a time, such as 2h"
        raise InputError("trainer.seconds_per_update", cause)
    if plan.trainer.needs_pace:  # the rest is checked once the run's length is known
        _ = (plan.units, plan.schedule, plan.hooks())
        return

    # Each of these refuses its own bad settings as it is built.
    intervals = plan.intervals
    scheduler = plan.scheduler()
    hooks = plan.hooks()

    _warn_of_unfinished_ramp(plan)
    stops_early = any(isinstance(hook, EarlyStop) for hook in hooks.values())
    if (scheduler.plateau or stops_early) and intervals.eval_every is None:
        cause = "is null, and plateau and early stopping act on evaluations"
        error = InputError("trainer.eval_every", cause)
        if not plan.objects:
            raise error
        log.warning("%s", error)  # a script may pass the same hooks to every `fit`


def warn_of_sweep_keys(overrides: Iterable[str], plan: Plan | None = None) -> None:
    """Warn a single run of each `sweep` key that was typed, or that the plan's config sets."""
    typed_keys = {override.partition("=")[0].lstrip("+") for override in overrides}
    for key, default in SWEEP_DEFAULTS.items():
        is_configured = plan is not None and plan.config["sweep"].get(key) != default
        if f"sweep.{key}" in typed_keys or is_configured:
            log.warning("sweep.%s: has no effect on a single run. To sweep, add -m", key)


def _warn_of_unfinished_ramp(plan: Plan) -> None:
    phase_ends = plan.units.ramp_ends(plan.trainer.length)
    total = plan.frame.clock.total
    if phase_ends and phase_ends[-1] > total and not plan.parent:
        log.warning(
            "data.batch_ramp: lasts %s updates, and the run %s, so data.batch_size is never "
            "reached",
            f"{phase_ends[-1]:,}",
            f"{total:,}",
        )
