"""Refuse bad settings before torch is loaded or a folder is made, however a run was started."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping

from harness.checks.hooks import may_add_metrics
from harness.checks.ownership import is_ours
from harness.clock import seconds_in
from harness.config.extra_optimizers import extra_schedulers
from harness.config.plan import Plan
from harness.config.secrets import check_secrets
from harness.config.sections import SWEEP_DEFAULTS
from harness.engine.hook import Hook
from harness.engine.trainer import Trainer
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
    extras = extra_schedulers(plan)

    _warn_of_unfinished_ramp(plan)
    for extra in extras:
        if plan.trainer.shard:
            raise InputError(extra.key, "can't be combined with trainer.shard")
        if extra.start >= intervals.clock.total:
            log.warning(
                "%s.start: is %s, and the run has %s updates, so this optimizer never steps",
                extra.key,
                f"{extra.start:,}",
                f"{intervals.clock.total:,}",
            )
        if extra.scheduler.plateau and intervals.eval_every is None:
            raise InputError(f"{extra.key}.scheduler", "acts on evaluations, and the run has none")
    if not plan.has_validation:
        _refuse_what_needs_validation(plan, hooks)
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


def _refuse_what_needs_validation(plan: Plan, hooks: Mapping[str, Hook]) -> None:
    sweep = plan.config.get("sweep") or {}
    needs_validation = {
        "trainer.monitor": plan.trainer.monitor is not None,
        "trainer.eval_every": plan.trainer.eval_every not in (None, Trainer.eval_every),
        "scheduler": plan.scheduler().plateau is not None,
        "sweep.halving": sweep.get("halving") is not None,
        "sweep.tune": sweep.get("tune") is not None,
        "sweep.rank_by": sweep.get("rank_by") == "best",
    }
    for name, hook in hooks.items():
        needs_validation[f"hooks.{name}"] = isinstance(hook, EarlyStop) or may_add_metrics(hook)
    for key, is_needed in needs_validation.items():
        if is_needed:
            cause = "needs evaluations, and the data has no validation set. Give it data.val"
            raise InputError(key, cause)
    for name, hook in hooks.items():
        if not is_ours(type(hook).on_eval_end):
            log.warning("hooks.%s: with no validation set, its on_eval_end is never called", name)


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
